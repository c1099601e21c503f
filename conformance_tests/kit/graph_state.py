"""Asking a runner about its graphs. A rank's process imports this, so it imports little."""

from __future__ import annotations

from typing import Any

from fd_backends.contract import ModelRunner, Rank
from fd_backends.runner import OpsRunner


def graph_state(runner: ModelRunner[Any], rank: Rank | None = None) -> tuple[int, str] | None:
    """How many steps it has replayed, and why it gave its graphs up. None if it does not tell."""
    return (runner.graph_replays, runner.graph_failure) if isinstance(runner, OpsRunner) else None
