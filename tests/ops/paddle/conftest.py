import contextlib
import re

import pytest
from paddle.base.core import set_vlog_level

from fd_backends import LLM
from fd_backends.contract import Backend, Capabilities, Probe
from fd_backends.plugins import Plugins
from fd_backends.runner import OpsRunner


def log_kernels(level):
    set_vlog_level({"api": level, "api_custom_impl": level, "fused_api": level})


log_kernels(0)  # A log line follows only a level that was named before the line was first reached.


class OnOps(Backend):
    name = "on-ops"
    capabilities = Capabilities(interface_version=1, dtypes=("float32",))

    def __init__(self, ops):
        self.ops = ops

    def probe(self):
        return Probe(devices=("CPU",))

    def create_runner(self, options):
        return OpsRunner(self.ops, options)


@pytest.fixture
def llm_on():
    """An engine on the given ops, whatever their dtype."""
    with contextlib.ExitStack() as stack:

        def make(ops, model, **options):
            plugins = Plugins(backends={"on-ops": OnOps(ops)})
            usual = {"num_blocks": 160, "max_model_len": 256, "max_num_seqs": 8}
            return stack.enter_context(LLM(model.folder, plugins=plugins, **usual | options))

        yield make


@pytest.fixture
def kernels_of(capfd):
    """Calls a function, and returns the (kernel, dtype) pairs that Paddle logs as it picks them."""

    def trace(run):
        capfd.readouterr()
        log_kernels(6)
        try:
            run()
        finally:
            log_kernels(0)
        return re.findall(r"(\w+) API kernel key: \[\w+, [^,]+, (\w+)\]", capfd.readouterr().err)

    return trace
