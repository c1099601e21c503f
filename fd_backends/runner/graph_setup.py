"""`GraphSetup`: asking the ops for the graphs of a model's decode steps."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

from fd_backends.contract import Graphs, ModelError, ModelSpec, Ops
from fd_backends.kernels.implementations import is_default
from fd_backends.runner.cache_groups import CacheGrouping, PlanSpec
from fd_backends.runner.decode_graphs import MAX_ROWS, DecodeGraphs
from fd_backends.runner.graph_check import GraphCheck
from fd_backends.runner.states import StagedStates

logger = logging.getLogger(__name__)


class GraphSetup:
    """Knows whether a model gets graphs, and what they ask of its cache groups."""

    def __init__(self, ops: Ops, spec: ModelSpec, max_model_len: int, *, wanted: bool) -> None:
        self._ops, self._max_model_len, self._wanted = ops, max_model_len, wanted
        self._max_rows = min(spec.max_sampled_rows, MAX_ROWS)

    def _make(self, plan: PlanSpec) -> Graphs | None:
        if not self._wanted:
            return None
        max_blocks = -(-self._max_model_len // plan.shape.block_size)
        return self._ops.make_graphs(plan.shape, self._max_rows, max_blocks)

    @property
    def sees_routing(self) -> bool:
        """Whether the expert ids of every step can be read, those of replayed steps included."""
        has_graphs = self._wanted and not is_default(self._ops, "make_graphs")
        return self._ops.graphs_refresh_kept_tensors or not has_graphs

    def choose_grouping(
        self, grouping: CacheGrouping, as_one_group: Callable[[], CacheGrouping]
    ) -> CacheGrouping:
        """Return `grouping`, unless that would cost the backend its graphs."""
        if len(grouping.plans) == 1 or not (graphs := self._make(grouping.plans[0])):
            return grouping
        graphs.close()
        if graphs.takes_groups:
            return grouping
        name = type(graphs).__name__
        if len((grouping := as_one_group()).plans) > 1:
            raise ModelError(
                f"this model's layers differ in their key heads, and {name} does not set "
                "takes_groups; start with enforce_eager"
            )
        logger.warning(
            "%s does not set takes_groups, so layers with a sliding window keep as many blocks "
            "as the others",
            name,
        )
        return grouping

    def decode_graphs(
        self, plans: Sequence[PlanSpec], check: GraphCheck, *, has_states: bool
    ) -> DecodeGraphs | None:
        """Return the keeper of the model's graphs, or None if it runs without any."""
        graphs = [one for plan in plans if (one := self._make(plan))]
        if len(graphs) < len(plans):
            return None
        if not has_states:
            return DecodeGraphs(graphs, self._max_rows, check)
        if stager := self._ops.make_state_stager(self._max_rows):
            return DecodeGraphs(graphs, self._max_rows, check, StagedStates(stager))
        logger.warning(
            "%s has no make_state_stager, so models with recurrent layers run without graphs",
            type(self._ops).__name__,
        )
        for one in graphs:
            one.close()
        return None
