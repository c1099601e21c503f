"""`OpsRunner`: steps, turned into calls of one device's `Ops`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple, TypeVar, cast

import numpy as np

from fd_backends.contract import (
    ConfigError,
    Download,
    Floats,
    FreeMemory,
    Graphs,
    Ints,
    KvCacheDtype,
    LayerCache,
    LogitEdits,
    LogprobQuery,
    MissingOpsError,
    ModelError,
    ModelInfo,
    ModelRunner,
    ModelSpec,
    Ops,
    RunnerOptions,
    SamplingPlan,
    Scores,
    ScoreSpan,
    States,
    StepBatch,
    StepResult,
    Tensor,
    WeightUpdate,
)
from fd_backends.kernels import kernels_of, routing
from fd_backends.kernels.implementations import is_default, lacks, views_caches
from fd_backends.models import Device
from fd_backends.models.checkpoints.checkpoint import Checkpoint
from fd_backends.models.checkpoints.config import (
    ModelConfig,
    check_divisible,
    read_config,
    read_update_config,
)
from fd_backends.models.checkpoints.opening import open_checkpoint
from fd_backends.models.families import fd_backends_get_models
from fd_backends.models.layers.decoder import DecoderForward
from fd_backends.runner.cache_groups import CacheGrouping, PlanSpec, by_layer, group_layers
from fd_backends.runner.cache_type import automatic_cache_type
from fd_backends.runner.decode_graphs import MAX_ROWS, DecodeGraphs, GraphFailure, ModelOutput
from fd_backends.runner.graph_check import GraphCheck
from fd_backends.runner.largest_step import largest_step
from fd_backends.runner.loaded_weights import LoadedWeights
from fd_backends.runner.span_scores import SpanScores
from fd_backends.runner.states import StagedStates, allocate_states, slot_bytes
from fd_backends.runner.weight_loader import WeightLoader
from fd_backends.runner.weight_memory import working_bytes

logger = logging.getLogger(__name__)

_UPDATE_ADVICE: Final = "call sleep(level=2) first, which discards the old weights"
_Method = TypeVar("_Method", bound=Callable[..., Any])


class _BoundModel(NamedTuple):
    """A model's two functions over its loaded weights."""

    forward: DecoderForward
    head: Callable[[Tensor], Tensor]
    routed: list[Tensor]
    """Where `forward` leaves the expert ids that it has chosen."""


@dataclass(slots=True)
class _StepHandle:
    """A step's logits until they are sampled, and its results on their way to the host."""

    logits: Tensor | None = None
    drawn: Download | None = None
    raw_scores: Download | None = None
    processed_scores: Download | None = None
    spans: list[SpanScores] = field(default_factory=list)
    routed: Callable[[], Ints] | None = None


def _exclusive(method: _Method) -> _Method:
    """Mark a method of the runner that uses the device, so that it runs in `exclusive_use`."""

    def run(self: OpsRunner, *args: Any, **options: Any) -> Any:
        with self._exclusive_use():
            return method(self, *args, **options)

    # Tracebacks, and the suite's reports of a failed call, show the code's own name.
    run.__code__ = run.__code__.replace(co_name=method.__name__)
    return cast(_Method, functools.update_wrapper(run, method))


class OpsRunner(ModelRunner[_StepHandle]):
    """Runs every supported architecture on the given `Ops`, with overlap and weight updates.

    It is batch invariant if the ops are, replays decode steps if they make graphs, and holds one
    rank's shard if they have collectives. The last two follow `options`.

    Ops whose framework has state for the whole process, as Paddle has, may have a method
    `exclusive_use` that returns a context manager. The runner calls them only inside it.
    """

    quantizes = True
    narrows_cache = True

    _model: _BoundModel
    _config: ModelConfig
    _loader: WeightLoader
    _grouping: CacheGrouping
    _cache_dtype: KvCacheDtype | None
    _spec: ModelSpec
    _info: ModelInfo
    _working_bytes: int
    _waiting_bytes: int

    def __init__(self, ops: Ops, options: RunnerOptions) -> None:
        self.ops = ops
        # The suite and the workbench put wrappers in `self.ops`. Routing needs the ops themselves.
        self._kernels = kernels_of(ops)
        self._find_routes = functools.partial(routing.find_routes, ops)
        self._takes_format = functools.partial(routing.takes_format, ops)
        self._require_options = functools.partial(routing.require_options, ops)
        self._views_caches = functools.partial(views_caches, ops)
        self.graph_replays = 0
        """How many steps have been replayed from a graph."""
        self.graph_failure = ""
        """Why the loaded model's graphs were given up, if they were."""
        self._enforce_eager = options.enforce_eager
        self._rank = options.rank
        self._dtype = options.dtype
        self._families: Mapping[str, Any] = {**fd_backends_get_models(), **options.models}
        self._exclusive_use = getattr(ops, "exclusive_use", contextlib.nullcontext)
        with self._exclusive_use():
            if self._rank.size > 1:
                ops.join_ranks(self._rank)
            if options.enforce_eager:
                self._kernels.leave_out("make_graphs")
            self._kernels.self_test(self._rank.size, self._rank.index)
        self._weights = LoadedWeights()
        self._graphs: DecodeGraphs | None = None
        self._caches: list[LayerCache] = []
        """By layer. Layers of different cache groups may have the same one."""
        self._states: dict[int, tuple[States, ...]] = {}
        """By the number of each recurrent layer."""
        self._last_drawn: Tensor | None = None

    @property
    def architectures(self) -> Collection[str]:
        return self._families.keys()

    @property
    def weight_bytes(self) -> int:
        """The least memory that the loaded model's weights take on this rank."""
        return self._loader.num_bytes

    @_exclusive
    def check_before_download(self, spec: ModelSpec) -> None:
        try:
            config = read_config(spec.config, self._families)
        except (ModelError, KeyError):
            return  # The config is for `load_model` to judge, which a subclass may override.
        self._check_runnable(config, spec)
        self._new_loader(config, spec).check_room()

    def _check_runnable(self, config: ModelConfig, spec: ModelSpec) -> None:
        decoder = config.decoder
        if config.family.overflows_float16 and self._dtype == "float16":
            raise ConfigError(
                f"the activations of {type(config.family).__name__} models overflow "
                "dtype='float16'; use bfloat16 or float32"
            )
        if config.family.overflows_float16 and spec.kv_cache_dtype == "float16":
            raise ConfigError(
                f"the activations of {type(config.family).__name__} models overflow "
                "kv_cache_dtype='float16'; use bfloat16 or int8"
            )
        if spec.kv_cache_dtype not in (None, "auto") and not self._narrow_route():
            raise MissingOpsError(
                f"kv_cache_dtype={spec.kv_cache_dtype!r}: {type(self.ops).__name__} does not "
                f"honour it, and keeps its cache in {self._dtype}; leave the option out"
            )
        if missing := [op for op in decoder.needed_ops() if lacks(self.ops, op)]:
            raise MissingOpsError(
                f"this model needs ops that {type(self.ops).__name__} lacks: {', '.join(missing)}. "
                "NumpyOps, TorchOps and PaddleOps have them, and so do their subclasses"
            )
        self._find_routes(routing.options_among(decoder.needed_ops()))
        check_divisible(decoder, self._rank.size)

    def _narrow_route(self) -> routing.Route | None:
        """Who would run attention over a narrow cache, if anyone can."""
        try:
            return self._find_routes(["kv_cache_dtype"])[0]
        except MissingOpsError:
            return None

    def _report_replaced_family(self, architecture: str) -> None:
        used, own = type(self._families[architecture]), fd_backends_get_models().get(architecture)
        if own and used is not type(own) and self._rank.index == 0:
            logger.warning(
                "%s runs with a plugin's family, %s.%s, in place of the built-in one",
                *(architecture, used.__module__, used.__qualname__),
            )

    def _new_loader(self, config: ModelConfig, spec: ModelSpec) -> WeightLoader:
        return WeightLoader(self.ops, self._dtype, self._rank, config, spec, self._takes_format)

    @_exclusive
    def load_model(self, spec: ModelSpec) -> ModelInfo:
        config = read_config(spec.config, self._families)
        decoder = config.decoder
        rotary = decoder.shortest_rotary
        if spec.max_model_len is not None and spec.max_model_len > rotary.max_positions:
            raise ConfigError(
                f"max_model_len={spec.max_model_len} exceeds the model's {rotary.max_positions} "
                f"positions ({rotary.limit_reason})"
            )
        self._check_runnable(config, spec)
        self._require_options(routing.options_among(decoder.needed_ops()))
        self._report_replaced_family(spec.config["architectures"][0])
        self._spec, self._config = spec, config
        max_model_len = spec.max_model_len or rotary.max_positions
        asked = spec.kv_cache_dtype
        self._plan_caches(None if asked == "auto" else asked, max_model_len)
        self._loader = self._new_loader(config, spec)
        weights = self._loader.load_first()
        if asked == "auto" and (chosen := self._automatic_cache_type(weights)):
            self._plan_caches(chosen, max_model_len)
        self._install(weights)
        self._info = ModelInfo(
            vocab_size=decoder.embedding.vocab_size,
            max_model_len=max_model_len,
            block_bytes=sum(map(self.ops.cache_block_bytes, self._grouping.caches)),
            cache_groups=self._grouping.groups,
            kv_cache_dtype=self._cache_dtype,
            state_bytes=slot_bytes(decoder.state_specs(self._rank.size)),
            experts=decoder.expert_layers if self._sees_routing() else None,
        )
        on_host = self.ops.free_memory().shared_with_host
        self._waiting_bytes = 0 if on_host else self.ops.logits_slice_bytes // 4
        try:
            measured = self.ops.peak_memory(self._run_largest_step)
        except MemoryError as error:
            raise ConfigError(
                "the largest step does not fit beside the weights; "
                "lower max_num_batched_tokens or max_num_seqs"
            ) from error
        self._working_bytes = (
            working_bytes(self.ops, decoder, spec) if measured is None else measured
        )
        return self._info

    def _automatic_cache_type(self, weights: LoadedWeights) -> KvCacheDtype | None:
        """A narrow cache is never chosen at the cost of the backend's own attention."""
        chosen = automatic_cache_type(
            weights.rounded_bits,
            self._config.decoder.cache_specs(self._rank.size),
            dtype=self._dtype,
            overflows_float16=self._config.family.overflows_float16,
        )
        route = self._narrow_route() if chosen else None
        return chosen if route and not (route.passed_over or route.inherited) else None

    def _plan_caches(self, dtype: KvCacheDtype | None, max_model_len: int) -> None:
        if dtype:
            self._require_options(["kv_cache_dtype"])
        self._cache_dtype = dtype
        self._grouping = self._group_layers(max_model_len)

    def _group_layers(self, max_model_len: int) -> CacheGrouping:
        """Group the layers by what they keep, unless that would cost the backend its graphs."""
        group = functools.partial(
            group_layers,
            self._config.decoder.cache_specs(self._rank.size),
            block_size=self._spec.block_size,
            max_model_len=max_model_len,
            block_bytes=self.ops.cache_block_bytes,
            has_views=self._views_caches(),
            dtype=self._cache_dtype,
        )
        grouping = group(max_groups=self._spec.max_cache_groups)
        if len(grouping.plans) == 1:
            return grouping
        if not (graphs := self._new_graphs(grouping.plans[0], max_model_len)):
            return grouping
        graphs.close()
        if graphs.takes_groups:
            return grouping
        name = type(graphs).__name__
        if len((grouping := group(max_groups=1)).plans) > 1:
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

    @property
    def _graph_rows(self) -> int:
        return min(self._spec.max_sampled_rows, MAX_ROWS)

    def _new_graphs(self, plan: PlanSpec, max_model_len: int) -> Graphs | None:
        if self._enforce_eager:
            return None
        max_blocks = -(-max_model_len // plan.shape.block_size)
        return self.ops.make_graphs(plan.shape, self._graph_rows, max_blocks)

    def _sees_routing(self) -> bool:
        """Whether the expert ids of every step can be read, those of replayed steps included."""
        has_graphs = not self._enforce_eager and not is_default(self.ops, "make_graphs")
        return self.ops.graphs_refresh_kept_tensors or not has_graphs

    def _install(self, weights: LoadedWeights) -> None:
        self._weights, decoder = weights, self._config.decoder
        # A self-test that waited for the first call would count as that step's memory.
        unused = {"apply_experts"} if weights.quantized else set()
        self._kernels.self_test_ops({*decoder.needed_ops()} - unused)
        device = Device(
            self.ops,
            self._rank,
            weights.handles,
            quantized=weights.quantized,
            dtype=self._dtype,
            on_options=self._require_options,
            kv_cache_dtype=self._cache_dtype,
        )
        self._model = _BoundModel(
            decoder.bind(device), decoder.embedding.bind_head(device), device.routed
        )

    def _logits(self, hidden: Tensor, rows: Tensor) -> Tensor:
        return self._model.head(self.ops.take_rows(hidden, rows))

    def _run_largest_step(self) -> None:
        batch, plan = largest_step(self._spec, self._info, 2 * self._slice_rows)
        self._caches = self._new_caches(1)
        if self._info.state_bytes:
            self.allocate_states(1)
        step = self.forward(batch)
        self.sample(step, plan)
        self.collect(step)
        self._caches, self._states, self._last_drawn = [], {}, None

    @_exclusive
    def free_memory(self) -> FreeMemory:
        free = self.ops.free_memory()
        return dataclasses.replace(
            free,
            num_bytes=max(0, free.num_bytes - self._working_bytes),
            used_bytes=self.weight_bytes + self._working_bytes,
        )

    def _new_caches(self, num_blocks: int) -> list[LayerCache]:
        return self._grouping.allocate(self.ops, num_blocks)

    @_exclusive
    def allocate_cache(self, num_blocks: int) -> None:
        self._caches = self._new_caches(num_blocks)
        self._graphs = self._new_decode_graphs()

    def _new_decode_graphs(self) -> DecodeGraphs | None:
        plans = self._grouping.plans
        graphs = [one for p in plans if (one := self._new_graphs(p, self._info.max_model_len))]
        if len(graphs) < len(plans):
            return None
        check = GraphCheck(self.ops, self._dtype, self._rank.size)
        if not self._info.state_bytes:
            return DecodeGraphs(graphs, self._graph_rows, check)
        if stager := self.ops.make_state_stager(self._graph_rows):
            return DecodeGraphs(graphs, self._graph_rows, check, StagedStates(stager))
        logger.warning(
            "%s has no make_state_stager, so models with recurrent layers run without graphs",
            type(self.ops).__name__,
        )
        for one in graphs:
            one.close()
        return None

    @_exclusive
    def allocate_states(self, num_slots: int) -> None:
        specs = self._config.decoder.state_specs(self._rank.size)
        self._states = allocate_states(self.ops, specs, num_slots)

    @_exclusive
    def allocate_host(self, rows: int, columns: int) -> Ints:
        return self.ops.allocate_host(rows, columns)

    @_exclusive
    def warm_up(self) -> None:
        self.ops.warm_up()
        if self._graphs:
            try:
                self._graphs.warm_up(self._run_staged)
            except GraphFailure as failure:
                self._give_up_graphs(str(failure))

    def _give_up_graphs(self, cause: str) -> None:
        """Go on without graphs, also after an update or a sleep."""
        assert self._graphs is not None
        graphs, self._graphs, self._enforce_eager = self._graphs, None, True
        if self._rank.index == 0:
            logger.warning("decode steps run without graphs from now on: %s", cause)
        self._kernels.note_replaced("make_graphs", cause)
        self.graph_failure = cause
        graphs.close()

    def _run_model(
        self, ids: Tensor, positions: Tensor, plans: Sequence[Any], state_plan: Any
    ) -> ModelOutput:
        model, caches = self._model, [*self._caches]
        plans = by_layer(plans, self._grouping.plan_of_layer)
        for layer, states in self._states.items():
            caches[layer], plans[layer] = states, state_plan
        try:
            return ModelOutput(model.forward(ids, positions, caches, plans), [*model.routed])
        finally:
            model.routed.clear()

    def _run_staged(self, ids: Tensor, positions: Tensor, plans: Sequence[Any]) -> ModelOutput:
        states = self._graphs and self._graphs.states
        return self._run_model(ids, positions, plans, states and states.plan)

    def _carry(self, ids: Tensor, links: list[Tensor]) -> Tensor:
        return self.ops.carry_tokens(ids, links[0], self._last_drawn, links[1]) if links else ids

    @_exclusive
    def forward(self, batch: StepBatch) -> _StepHandle:
        layouts, carried = (batch.layout, *batch.other_layouts), batch.carried
        if len(layouts) != (groups := len(self._grouping.groups)):
            raise ValueError(f"the step has {len(layouts)} layouts for {groups} cache groups")
        if self._info.state_bytes and not (batch.states and self._states):
            raise ValueError("a model with recurrent layers needs allocate_states, and step states")
        wanted = [(plan.layout(layouts), plan.shape) for plan in self._grouping.plans]
        indices = [batch.sample_rows, *((carried.rows, carried.sources) if carried else ())]
        staged = self._graphs and self._graphs.stage(
            batch.token_ids, indices, [layout for layout, _ in wanted], batch.states
        )
        if self._graphs and staged:
            ids, sample_rows, *links = staged[0].tensors
            try:
                hidden, routed = self._graphs.run(
                    self._run_staged, self._carry(ids, links), staged, len(batch.token_ids)
                )
                self.graph_replays += 1
            except GraphFailure as failure:
                self._give_up_graphs(str(failure))
        if not (self._graphs and staged):
            arrays = [batch.token_ids, batch.layout.positions, *indices]
            uploads = [self.ops.upload_step(arrays, *one) for one in wanted]
            ids, positions, sample_rows, *links = uploads[0][0]
            plans = [plan for _, plan in uploads]
            states = batch.states and self.ops.plan_states(batch.layout.query_starts, batch.states)
            hidden, routed = self._run_model(self._carry(ids, links), positions, plans, states)
        # Each span and the sampled rows get calls of their own: on most devices a row's bits depend
        # on the size of its matrix, and one request's scoring must not move another's results.
        return _StepHandle(
            routed=self._download_routed(routed, len(batch.token_ids))
            if self._info.experts
            else None,
            logits=self._logits(hidden, sample_rows) if len(batch.sample_rows) else None,
            spans=[self._score(hidden, span) for span in batch.score_spans],
        )

    def _download_routed(self, routed: list[Tensor], rows: int) -> Callable[[], Ints]:
        download = self.ops.download([self.ops.join_columns(routed)])
        return lambda: download()[0][:rows]  # A graph's step has padding rows.

    @property
    def _slice_rows(self) -> int:
        return max(1, self.ops.logits_slice_bytes // (4 * self._info.vocab_size))

    def _score(self, hidden: Tensor, span: ScoreSpan) -> SpanScores:
        size = self._slice_rows
        all_rows = np.arange(span.first_row, span.first_row + len(span.targets), dtype=np.int32)
        scores = SpanScores(len(all_rows), span.query.width, self._waiting_bytes)
        for start in range(0, len(all_rows), size):
            part = slice(start, start + size)
            rows, targets = self.ops.upload([all_rows[part], span.targets[part]])
            query = LogprobQuery(
                temperatures=span.query.temperatures[part],
                normalize=span.query.normalize[part],
                top_k=np.full(len(all_rows[part]), span.query.width, np.int32),
                entropy=span.query.entropy,
            )
            scores.add(part, self._ask(self._logits(hidden, rows), targets, query))
        return scores

    def _ask(self, logits: Tensor, ids: Tensor, query: LogprobQuery) -> Download:
        return self.ops.download(self.ops.logprobs(logits, ids, query))

    @_exclusive
    def read_logits(self, step: _StepHandle, edits: LogitEdits, rows: Ints) -> Floats:
        [wanted] = self.ops.upload([rows])
        edited = self.ops.take_rows(self.ops.edit_logits(step.logits, edits), wanted)
        return self.ops.download([edited])()[0]

    @_exclusive
    def sample(self, step: _StepHandle, plan: SamplingPlan) -> None:
        ops, raw = self.ops, step.logits
        step.logits = None
        edited = raw if plan.edits is None else ops.edit_logits(raw, plan.edits)
        ids, processed = ops.draw(edited, plan.draw, plan.processed_query is not None)
        self._last_drawn = ids
        step.drawn = ops.download([ids])
        if plan.raw_query is not None:
            step.raw_scores = self._ask(raw, ids, plan.raw_query)
        if plan.processed_query is not None:
            step.processed_scores = self._ask(processed, ids, plan.processed_query)

    @_exclusive
    def collect(self, step: _StepHandle) -> StepResult:
        if step.drawn is None:  # Nothing else may depend on the forward pass, so wait for it here.
            step.drawn = self.ops.download(self.ops.upload([np.empty(0, np.int32)]))
        return StepResult(
            token_ids=step.drawn()[0],
            raw_scores=Scores(*step.raw_scores()) if step.raw_scores else None,
            processed_scores=Scores(*step.processed_scores()) if step.processed_scores else None,
            span_scores=tuple(span.wait() for span in step.spans),
            routed_experts=step.routed() if step.routed else None,
        )

    def _open(self, update: WeightUpdate) -> Checkpoint:
        config = self._config
        if update.config is not None:
            config = read_update_config(config, update.config, self._families)
        return open_checkpoint(config, update.weights)

    def check_weights(self, update: WeightUpdate) -> None:
        self._open(update)

    @_exclusive
    def update_weights(self, update: WeightUpdate) -> None:
        try:
            advice = _UPDATE_ADVICE if self._weights.handles else "free some memory"
            self._install(self._loader.load(self._open(update), advice))
        finally:
            self.ops.release_memory()

    @_exclusive
    def release_cache(self) -> None:
        if self._graphs:
            self._graphs.close()
        self._graphs, self._caches, self._states, self._last_drawn = None, [], {}, None
        self.ops.release_memory()

    @_exclusive
    def offload_weights(self, *, discard: bool) -> None:
        self._weights = LoadedWeights() if discard else self._weights.moved(to_host=True)
        vars(self).pop("_model", None)
        self.ops.release_memory()

    @_exclusive
    def restore_weights(self) -> None:
        self._install(self._weights.moved(to_host=False))

    @_exclusive
    def close(self) -> None:
        self.release_cache()
        self.offload_weights(discard=True)
        self.ops.close()
