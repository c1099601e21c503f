import logging
import subprocess
import sys

import pytest

from fd_backends import LLM, BackendUnavailableError, ConfigError, SamplingParams, UnsupportedError
from fd_backends.plugins import discover
from fd_backends.plugins.selection import choose_backend

PLUGIN = """
from fd_backends.contract import *
from fd_backends.ops.plugin import NumpyBackend

class Mine(NumpyBackend):
    name = "mine"
    {}

@hookimpl
def fd_backends_get_backends():
    return [Mine()]
"""
ABSENT = (
    'priority = 99\n    def probe(self): return Probe(reason="no chip", remedy="pip install chip")'
)


def test_own_backends_come_from_entry_points_best_first(plugins):
    assert [name for name in plugins.backends if name in ("numpy", "cpu", "torch-cpu")] == [
        "cpu",
        "torch-cpu",
        "numpy",
    ]
    assert plugins.entry_points["cpu"] == "fd_backends_cpu.plugin"
    assert plugins.failures == ()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import a_missing_runtime", "ModuleNotFoundError: No module named 'a_missing_runtime'"),
        ("raise SystemExit('no licence')", "SystemExit: no licence"),
        (
            PLUGIN.format("capabilities = Capabilities(interface_version=7, dtypes=('float32',))"),
            "interface version 7",
        ),
        (PLUGIN.format("name = 'cpu'"), "the backend 'cpu' is already provided by cpu"),
        (PLUGIN.format("").replace("get_backends", "get_backend"), "unknown hook"),
        (PLUGIN.format("").replace("@hookimpl", ""), "marks no function"),
        (PLUGIN.format("").replace("[Mine()]", "[Mine]"), "not an instance of Backend"),
    ],
    ids=["import", "exit", "version", "name", "misspelt", "unmarked", "class"],
)
def test_broken_plugin_is_reported_and_harms_no_other(install, source, cause):
    install("a_broken", source)
    install("z_healthy", PLUGIN.format("name = 'healthy'"))
    plugins = discover()
    [failure] = plugins.failures
    assert "a_broken" in failure.plugin and cause in failure.cause
    assert type(plugins.backends["cpu"]).__name__ == "CpuBackend"
    assert choose_backend(plugins, "healthy")[0].name == "healthy"
    with pytest.raises(BackendUnavailableError, match="a_broken"):
        choose_backend(plugins, "mine")


def test_auto_says_why_it_passed_over_a_better_backend(install, caplog):
    install("mine", PLUGIN.format(ABSENT))
    with caplog.at_level(logging.INFO):
        assert choose_backend(discover(), "auto")[0].name == "cpu"
    assert "'mine' is unavailable: no chip" in caplog.text


def test_named_backend_that_cannot_run_is_an_error(install, model):
    install("mine", PLUGIN.format(ABSENT))
    with pytest.raises(BackendUnavailableError, match=r"no chip.*pip install chip"):
        LLM(model.folder, backend="mine")


def test_emulation_is_named_and_never_automatic(install, model):
    install("mine", PLUGIN.format(ABSENT + "\n    def emulated(self): return NumpyBackend()"))
    assert LLM(model.folder, backend="mine", emulate=True).engine.device_name.endswith("(emulated)")
    with pytest.raises(ConfigError, match="named backend"):
        LLM(model.folder, emulate=True)
    with pytest.raises(UnsupportedError, match="no emulation"):
        LLM(model.folder, backend="cpu", emulate=True)


def test_installed_hook_is_chosen_by_name(install, model):
    install(
        "hooks",
        """
from fd_backends.contract import hookimpl
from fd_backends.sampling import Edits, Processor

class Always(Processor):
    def __init__(self, token): self.token = token
    def edits(self, sequence): return Edits(allow=[self.token])

@hookimpl
def fd_backends_get_sampling_hooks():
    return {"always": Always}
""",
    )
    params = SamplingParams(max_tokens=3, logits_processors=[("always", {"token": 42})])
    assert LLM(model.folder).generate("hi", params)[0].outputs[0].token_ids == [42] * 3


def test_importing_and_listing_load_no_framework():
    code = """
import sys, fd_backends, fd_backends.cli
from fd_backends import LLM, GuidedDecodingParams, SamplingParams
fd_backends.plugins.discover()
print(*sys.modules.keys() & {"torch", "transformers", "xgrammar", "llguidance", "triton", "paddle",
                             "ray"})
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
