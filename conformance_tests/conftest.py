import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config):
    if not config.pluginmanager.has_plugin("conformance_tests.plugin"):
        raise pytest.UsageError("add `-p conformance_tests.plugin --backend NAME`")
