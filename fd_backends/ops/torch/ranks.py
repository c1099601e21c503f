"""Joining torch.distributed without its launcher."""

from __future__ import annotations

import torch
from torch import distributed

from fd_backends.contract import Rank


def join(device: torch.device, rank: Rank) -> None:
    """Connect this process to the other ranks, unless it is connected already."""
    if device.type != "cpu":
        torch.get_device_module(device).set_device(device)
    if not distributed.is_initialized():
        distributed.init_process_group(
            distributed.Backend.default_device_backend_map[device.type],
            init_method=f"file://{rank.folder / 'store'}",
            rank=rank.index,
            world_size=rank.size,
        )
