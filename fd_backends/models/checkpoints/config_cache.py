"""Keeping a model's layers on disk, so that only its first start imports torch.

transformers' config classes import torch, which also computes the exact RoPE frequencies. That is
over half of a small model's start-up, and a backend such as `cpu` needs torch for nothing else.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, Final, TypeVar

import numpy as np

from fd_backends.models.family import ModelFamily
from fd_backends.support.disk_cache import DiskCache

_Config = TypeVar("_Config")
_READERS: Final = ("fd_backends", "transformers", "huggingface_hub", "torch")
"""The packages whose code reads a config for one of our families."""


def cached_config(
    raw: Mapping[str, Any], family: ModelFamily, read: Callable[[], _Config]
) -> _Config:
    """Return what `read` makes of this config, now or in an earlier process with the same code."""
    # A plugin's family may depend on any code. And a program that has imported transformers'
    # configs has little to save, and may have patched them.
    is_ours = type(family).__module__.startswith("fd_backends.")
    if not is_ours or "transformers.configuration_utils" in sys.modules:
        return read()
    return DiskCache("configs", _READERS).get((raw, family, _instruction_sets()), read)


def _instruction_sets() -> object:
    """What decides torch's last bits. Machines of several kinds may share a home folder."""
    return np.show_config("dicts").get("SIMD Extensions"), os.environ.get("ATEN_CPU_CAPABILITY")
