"""A platform plugin that runs any backend inside vLLM: `FD_BACKEND=cpu vllm serve MODEL`.

vLLM keeps its API, its scheduler and its grammars, and the backend's `ModelRunner` computes each
step. vLLM imports this module at every start, so it imports nothing but the standard library.
"""

from __future__ import annotations

import os
from typing import Final, NoReturn

TESTED_VLLM: Final = "0.36"
"""The release whose worker interface this package is written for, with its patch releases."""


def backend_name() -> str:
    """The backend that the environment names. It is empty if the plugin is to stay inactive."""
    return os.environ.get("FD_BACKEND", "")


def find_platform() -> str | None:
    """Tell vLLM what to call for its platform. This is the plugin's entry point.

    If this raised, vLLM would go on with another platform. So a refusal is left to that call.
    """
    if not backend_name():
        return None
    if _installed_vllm().split(".")[:2] != TESTED_VLLM.split("."):
        return f"{__name__}.refuse_version"
    return f"{__name__}.platform.BackendPlatform"


def refuse_version() -> NoReturn:
    """Stand in for the platform under a vLLM whose worker interface may differ."""
    raise RuntimeError(
        f"FD_BACKEND={backend_name()} needs vLLM {TESTED_VLLM}, and {_installed_vllm()} is "
        f"installed; install 'vllm=={TESTED_VLLM}.*', or unset FD_BACKEND"
    )


def _installed_vllm() -> str:
    from importlib.metadata import version

    return version("vllm")
