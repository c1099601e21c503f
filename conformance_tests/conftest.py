import pytest


def pytest_generate_tests(metafunc):
    if not metafunc.config.pluginmanager.has_plugin("conformance_tests.plugin"):
        pytest.exit("add `-p conformance_tests.plugin --backend NAME`", pytest.ExitCode.USAGE_ERROR)
