"""Work on a list, shared out by Ray Data."""

from __future__ import annotations

import logging
import pickle
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final, TypeVar

from fd_backends.cluster.placement import Placement
from fd_backends.engine import Engine

_In = TypeVar("_In")
_Out = TypeVar("_Out")
_RETRIES: Final = 3  # Ray's default would repeat for ever a batch that kills every worker.


class _Worker:
    """The Ray Data actor, which starts one engine and runs batches of work on it."""

    def __init__(self, placement: Placement, work: Callable[[Engine, Any], Iterable[Any]]) -> None:
        self._engine = placement.start_engine()
        self._work = work

    def __call__(self, row: dict[str, bytes]) -> dict[str, bytes]:
        # Pickled, so that Arrow gives no value another type or other bits.
        return {"batch": pickle.dumps(list(self._work(self._engine, pickle.loads(row["batch"]))))}


def map_batches(
    placement: Placement, work: Callable[[Engine, _In], Iterable[_Out]], batches: Iterable[_In]
) -> Iterator[_Out]:
    """Run `work` on each batch, spread over the workers, and yield the results.

    Each result comes exactly once and in order, even if a worker dies.
    """
    import pyarrow
    import ray.data

    logging.getLogger("ray.data").setLevel(logging.CRITICAL)  # It also raises what it logs.
    # Ray 2.64 drops the limit on retries, which is why the extra stops short of it.
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    # One at a time into Ray's object store, which spills to disk what does not fit in it.
    blocks = [ray.put(pyarrow.table({"batch": [pickle.dumps(batch)]})) for batch in batches]
    if not blocks:
        return
    results = ray.data.from_arrow_refs(blocks).map(
        _Worker,
        fn_constructor_args=(placement, work),
        compute=ray.data.ActorPoolStrategy(size=placement.count),
        max_task_retries=_RETRIES,
        **placement.request(),
    )
    for row in results.iter_rows():
        yield from pickle.loads(row["batch"])
