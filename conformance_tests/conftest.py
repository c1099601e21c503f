import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config):
    """Refuse to run without the suite's plugin, which supplies the backend."""
    if not config.pluginmanager.has_plugin("conformance_tests.plugin"):
        raise pytest.UsageError("add `-p conformance_tests.plugin --backend NAME`")
