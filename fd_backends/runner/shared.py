"""`OpsRunner`: steps, turned into calls of one device's `Ops`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Collection, Sequence
from typing import Any, Final, NamedTuple, TypeVar, cast

from fd_backends.contract import (
    BatchLayout,
    CacheShape,
    ConfigError,
    Floats,
    FreeMemory,
    Ints,
    KvCacheDtype,
    LayerCache,
    LogitEdits,
    ModelError,
    ModelInfo,
    ModelRunner,
    ModelSpec,
    Ops,
    RunnerOptions,
    SamplingPlan,
    States,
    StepBatch,
    StepResult,
    Tensor,
    WeightUpdate,
)
from fd_backends.kernels import kernels_of, routing
from fd_backends.kernels.implementations import views_caches
from fd_backends.models import Device
from fd_backends.models.checkpoints.checkpoint import Checkpoint
from fd_backends.models.checkpoints.config import (
    ModelConfig,
    read_config,
    read_update_config,
)
from fd_backends.models.checkpoints.opening import open_checkpoint
from fd_backends.models.layers.decoder import DecoderForward
from fd_backends.runner.cache_groups import CacheGrouping, by_layer, group_layers
from fd_backends.runner.decode_graphs import DecodeGraphs, GraphFailure, ModelOutput
from fd_backends.runner.graph_check import GraphCheck
from fd_backends.runner.graph_setup import GraphSetup
from fd_backends.runner.largest_step import largest_step
from fd_backends.runner.loaded_weights import LoadedWeights
from fd_backends.runner.model_support import ModelSupport
from fd_backends.runner.sampler import Sampler, StepHandle
from fd_backends.runner.states import allocate_states, slot_bytes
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


def exclusive(method: _Method) -> _Method:
    """Mark a method of the runner that uses the device, so that it runs in `exclusive_use`."""

    def run(self: OpsRunner, *args: Any, **options: Any) -> Any:
        with self._exclusive_use():
            return method(self, *args, **options)

    # Tracebacks, and the suite's reports of a failed call, show the code's own name.
    run.__code__ = run.__code__.replace(co_name=method.__name__)
    return cast(_Method, functools.update_wrapper(run, method))


class OpsRunner(ModelRunner[StepHandle]):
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
    _sampler: Sampler

    def __init__(self, ops: Ops, options: RunnerOptions) -> None:
        self.ops = ops
        # The suite and the workbench put wrappers in `self.ops`. Routing needs the ops themselves.
        self._kernels = kernels_of(ops)
        self._takes_format = functools.partial(routing.takes_format, ops)
        self._require_options = functools.partial(routing.require_options, ops)
        self._views_caches: Callable[[], bool] = functools.partial(views_caches, ops)
        self.graph_replays = 0
        """How many steps have been replayed from a graph."""
        self.graph_failure = ""
        """Why the loaded model's graphs were given up, if they were."""
        self._enforce_eager = options.enforce_eager
        self._rank = options.rank
        self._dtype = options.dtype
        self._support = ModelSupport(ops, options)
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
        return self._support.families.keys()

    @property
    def weight_bytes(self) -> int:
        """The least memory that the loaded model's weights take on this rank."""
        return self._loader.num_bytes

    @exclusive
    def check_before_download(self, spec: ModelSpec) -> None:
        try:
            config = read_config(spec.config, self._support.families)
        except (ModelError, KeyError):
            return  # The config is for `load_model` to judge, which a subclass may override.
        self._support.check(config, spec)
        self._new_loader(config, spec).check_room()

    def _new_loader(self, config: ModelConfig, spec: ModelSpec) -> WeightLoader:
        return WeightLoader(self.ops, self._dtype, self._rank, config, spec, self._takes_format)

    @exclusive
    def load_model(self, spec: ModelSpec) -> ModelInfo:
        config = read_config(spec.config, self._support.families)
        decoder = config.decoder
        rotary = decoder.shortest_rotary
        if spec.max_model_len is not None and spec.max_model_len > rotary.max_positions:
            raise ConfigError(
                f"max_model_len={spec.max_model_len} exceeds the model's {rotary.max_positions} "
                f"positions ({rotary.limit_reason})"
            )
        self._support.check(config, spec)
        self._require_options(routing.options_among(decoder.needed_ops()))
        self._support.report_replaced_family(spec.config["architectures"][0])
        self._spec, self._config = spec, config
        max_model_len = spec.max_model_len or rotary.max_positions
        asked = spec.kv_cache_dtype
        self._plan_caches(None if asked == "auto" else asked, max_model_len)
        self._loader = self._new_loader(config, spec)
        weights = self._loader.load_first()
        if asked == "auto" and (chosen := self._support.automatic_cache_type(config, weights)):
            self._plan_caches(chosen, max_model_len)
        self._install(weights)
        self._info = ModelInfo(
            vocab_size=decoder.embedding.vocab_size,
            max_model_len=max_model_len,
            block_bytes=sum(map(self.ops.cache_block_bytes, self._grouping.caches)),
            cache_groups=self._grouping.groups,
            kv_cache_dtype=self._cache_dtype,
            state_bytes=slot_bytes(decoder.state_specs(self._rank.size)),
            experts=decoder.expert_layers
            if self._graph_setup(max_model_len).sees_routing
            else None,
        )
        self._sampler = self._new_sampler()
        try:
            measured = self.ops.peak_memory(self._run_largest_step)
        except MemoryError as error:
            raise ConfigError(
                "the largest step does not fit beside the weights; "
                "lower max_num_batched_tokens or max_num_seqs"
            ) from error
        self._working_bytes = (
            working_bytes(self.ops, decoder, self._largest_bounds())
            if measured is None
            else measured
        )
        return self._info

    def _new_sampler(self) -> Sampler:
        return Sampler(self.ops, self._info.vocab_size)

    def _largest_bounds(self) -> ModelSpec:
        """The bounds of a step as the ops see it."""
        return self._spec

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
        return self._graph_setup(max_model_len).choose_grouping(
            group(max_groups=self._spec.max_cache_groups), lambda: group(max_groups=1)
        )

    def _graph_setup(self, max_model_len: int) -> GraphSetup:
        return GraphSetup(self.ops, self._spec, max_model_len, wanted=not self._enforce_eager)

    def _install(self, weights: LoadedWeights) -> None:
        self._weights, decoder = weights, self._config.decoder
        # A self-test that waited for the first call would count as that step's memory.
        unused = {"apply_experts"} if weights.quantized else set()
        self._kernels.self_test_ops({*decoder.needed_ops()} - unused)
        device = self._device(weights)
        self._model = _BoundModel(
            decoder.bind(device), decoder.embedding.bind_head(device), device.routed
        )

    def _device(self, weights: LoadedWeights) -> Device:
        return Device(
            self.ops,
            self._rank,
            weights.handles,
            quantized=weights.quantized,
            dtype=self._dtype,
            on_options=self._require_options,
            kv_cache_dtype=self._cache_dtype,
        )

    def _logits(self, hidden: Tensor, rows: Tensor) -> Tensor:
        return self._model.head(self.ops.take_rows(hidden, rows))

    def _largest_step(self) -> tuple[StepBatch, SamplingPlan]:
        return largest_step(self._spec, self._info, 2 * self._sampler.slice_rows)

    def _run_largest_step(self) -> None:
        batch, plan = self._largest_step()
        self._caches = self._new_caches(1)
        if self._info.state_bytes:
            self.allocate_states(1)
        step = self.forward(batch)
        self.sample(step, plan)
        self.collect(step)
        self._caches, self._states, self._last_drawn = [], {}, None

    @exclusive
    def free_memory(self) -> FreeMemory:
        free = self.ops.free_memory()
        return dataclasses.replace(
            free,
            num_bytes=max(0, free.num_bytes - self._working_bytes),
            used_bytes=self.weight_bytes + self._working_bytes,
        )

    def _new_caches(self, num_blocks: int) -> list[LayerCache]:
        return self._grouping.allocate(self.ops, num_blocks)

    @exclusive
    def allocate_cache(self, num_blocks: int) -> None:
        self._caches = self._new_caches(num_blocks)
        self._graphs = self._graph_setup(self._info.max_model_len).decode_graphs(
            self._grouping.plans,
            GraphCheck(self.ops, self._dtype, self._rank.size),
            has_states=self._info.state_bytes > 0,
        )

    @exclusive
    def allocate_states(self, num_slots: int) -> None:
        specs = self._config.decoder.state_specs(self._rank.size)
        self._states = allocate_states(self.ops, specs, num_slots)

    @exclusive
    def allocate_host(self, rows: int, columns: int) -> Ints:
        return self.ops.allocate_host(rows, columns)

    @exclusive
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

    def _layouts_by_plan(self, batch: StepBatch) -> list[tuple[BatchLayout, CacheShape]]:
        """Check that a step fits the model, and return what each attention plan is made from."""
        layouts = (batch.layout, *batch.other_layouts)
        if len(layouts) != (groups := len(self._grouping.groups)):
            raise ValueError(f"the step has {len(layouts)} layouts for {groups} cache groups")
        if self._info.state_bytes and not (batch.states and self._states):
            raise ValueError("a model with recurrent layers needs allocate_states, and step states")
        return [(plan.layout(layouts), plan.shape) for plan in self._grouping.plans]

    @exclusive
    def forward(self, batch: StepBatch) -> StepHandle:
        wanted, carried = self._layouts_by_plan(batch), batch.carried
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
        return self._start_results(
            batch,
            hidden,
            sample_rows,
            self.ops.join_columns(routed) if self._info.experts else None,
        )

    def _start_results(
        self, batch: StepBatch, hidden: Tensor, sample_rows: Tensor, routed: Tensor | None
    ) -> StepHandle:
        """Apply the head to the sampled rows and the spans, and start fetching the expert ids."""
        step, rows = StepHandle(num_sampled=len(batch.sample_rows)), len(batch.token_ids)
        if routed is not None:
            download = self.ops.download([routed])
            step.routed = lambda: download()[0][:rows]  # The step may have padding rows.
        # Each span and the sampled rows get calls of their own: on most devices a row's bits depend
        # on the size of its matrix, and one request's scoring must not move another's results.
        if step.num_sampled:
            step.logits = self._logits(hidden, sample_rows)
        for span in batch.score_spans:
            step.spans.append(self._sampler.score(functools.partial(self._logits, hidden), span))
        return step

    @exclusive
    def read_logits(self, step: StepHandle, edits: LogitEdits, rows: Ints) -> Floats:
        return self._sampler.read_logits(step, edits, rows)

    @exclusive
    def sample(self, step: StepHandle, plan: SamplingPlan) -> None:
        self._last_drawn = self._sampler.sample(step, plan)

    @exclusive
    def collect(self, step: StepHandle) -> StepResult:
        return self._sampler.collect(step)

    def _open(self, update: WeightUpdate) -> Checkpoint:
        config = self._config
        if update.config is not None:
            config = read_update_config(config, update.config, self._support.families)
        return open_checkpoint(config, update.weights)

    def check_weights(self, update: WeightUpdate) -> None:
        self._open(update)

    @exclusive
    def update_weights(self, update: WeightUpdate) -> None:
        try:
            advice = _UPDATE_ADVICE if self._weights.handles else "free some memory"
            self._install(self._loader.load(self._open(update), advice))
        finally:
            self.ops.release_memory()

    @exclusive
    def release_cache(self) -> None:
        if self._graphs:
            self._graphs.close()
        self._graphs, self._caches, self._states, self._last_drawn = None, [], {}, None
        self.ops.release_memory()

    @exclusive
    def offload_weights(self, *, discard: bool) -> None:
        self._weights = LoadedWeights() if discard else self._weights.moved(to_host=True)
        vars(self).pop("_model", None)
        self.ops.release_memory()

    @exclusive
    def restore_weights(self) -> None:
        self._install(self._weights.moved(to_host=False))

    @exclusive
    def close(self) -> None:
        self.release_cache()
        self.offload_weights(discard=True)
        self.ops.close()
