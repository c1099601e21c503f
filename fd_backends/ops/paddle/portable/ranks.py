"""Joining paddle.distributed without its launcher."""

from __future__ import annotations

import os

import paddle

from fd_backends.contract import Rank
from fd_backends.ops.paddle.portable import loopback_store

# Left to itself, Paddle would take gloo and the CPU for a custom device.
_COLLECTIVES = {"cpu": "gloo", "gpu": "nccl", "xpu": "bkcl"}


def join(device: str, rank: Rank) -> None:
    """Connect this process to the other ranks, unless it is connected already."""
    if paddle.distributed.is_initialized():
        return
    kind, _, index = device.partition(":")
    addresses = [f"127.0.0.1:{rank.port + number}" for number in range(rank.size)]
    os.environ.update(
        {
            "MASTER_ADDR": "127.0.0.1",  # A trainer's own would come before PADDLE_MASTER.
            "MASTER_PORT": str(rank.port),
            "PADDLE_MASTER": addresses[0],
            "PADDLE_TRAINER_ID": str(rank.index),
            "PADDLE_TRAINERS_NUM": str(rank.size),
            "PADDLE_CURRENT_ENDPOINT": addresses[rank.index],
            "PADDLE_TRAINER_ENDPOINTS": ",".join(addresses),
            "PADDLE_DISTRI_BACKEND": _COLLECTIVES.get(kind, "xccl"),
            **({f"FLAGS_selected_{kind}s": index} if index else {}),
        }
    )
    loopback_store.connect(rank)
    paddle.distributed.init_parallel_env()
