"""Keeping a program's own torch settings, such as a trainer's, from changing the ops' results.

Settings that belong to one thread are suspended for the length of an op. Those that belong to the
whole process are only read, because another thread may be relying on them at that moment.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which torch computes in the types of the tensors that it is given."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def lossy_matmul_setting(device: torch.device, dtype: torch.dtype) -> str | None:
    """Return the torch setting, if one is on, that makes products in this dtype less precise."""
    on_cuda = device.type == "cuda"
    if dtype == torch.float16 and on_cuda:
        is_on = getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False)
        return "allow_fp16_accumulation" if is_on else None
    if dtype != torch.float32:
        return None
    library: Any = torch.backends.cuda if on_cuda else torch.backends.mkldnn
    try:
        precision = library.matmul.fp32_precision
    except AttributeError:  # Before torch 2.9, one setting serves every library.
        precision = torch.get_float32_matmul_precision()
    exact = precision in ("none", "ieee", "highest")
    return None if exact else f"float32 matmul precision {precision!r}"
