"""The marks that take a test out of `make test`. docs/contributing.md describes the levels."""

import pytest

CI = pytest.mark.ci
"""It needs another interpreter, the hub or a whole suite."""

# The parts of `make test-full`. Such a mark wins over `CI`.
FULL_SUITES = pytest.mark.full(part="suites")
FULL_PADDLE = pytest.mark.full(part="paddle")
FULL_GPU = pytest.mark.full(part="gpu")
FULL_FAULTS = pytest.mark.full(part="faults")
FULL_MODELS = pytest.mark.full(part="models")
FULL_RAY = pytest.mark.full(part="ray")
FULL_VLLM = pytest.mark.full(part="vllm")

TIMEOUTS = {"full": 3600, "ci": 1200}
"""In seconds. pyproject.toml has the timeout of all other tests."""

QUICK_OR_WHOLE = pytest.mark.parametrize(
    "quick",
    [pytest.param(True, marks=CI, id="quick"), pytest.param(False, marks=FULL_SUITES, id="whole")],
)
