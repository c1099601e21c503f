"""`Subject`: one backend in one dtype, and the things that a check can have it make."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Final

import numpy as np
import pytest

from conformance_tests.kit.cases.sizes import THOROUGH, USUAL, Sizes
from conformance_tests.kit.graph_state import graph_state
from conformance_tests.kit.judge import Judge
from conformance_tests.kit.models.checkpoints import Model, Models
from conformance_tests.kit.models.quantized import rounded_model
from conformance_tests.kit.models.recipes import (
    ALL_RECIPES,
    MOE_RECIPES,
    RECIPES,
    WIDE_VOCAB_SIZE,
    Recipe,
)
from conformance_tests.kit.references.shadow import Shadow
from conformance_tests.kit.tolerances import AS_PRECISE_AS, ROUNDED_LOGPROB, TOLERANCES, Tolerance
from fd_backends import LLM
from fd_backends.contract import Backend, Feature, ModelRunner, ModelSpec, Ops, RunnerOptions
from fd_backends.distributed.sharded import ShardedRunner, create_runner
from fd_backends.engine.lifecycle.runner_limits import head_sizes
from fd_backends.kernels import KernelUsage, Limits, kernels_of
from fd_backends.kernels.implementations import is_default
from fd_backends.kernels.limits import nearest
from fd_backends.kernels.precision import loosest
from fd_backends.kernels.routing import find_routes
from fd_backends.plugins import Plugins
from fd_backends.runner import OpsRunner

_GRAPHS_GIVEN_UP: Final = (
    "The runner compares a graph's first replay with the same step run eagerly. Whatever differs "
    "between the steps of one key must lie in the staged tensors."
)


def is_run_anyway(kernel: KernelUsage) -> bool:
    """Whether the checks of single ops run a kernel that was given up, to explain its fault.

    On the fallback they would pass. An optional kernel may be given up without failing a run.
    """
    return kernel.failed_self_test and not kernel.optional and kernel.op != "make_graphs"


@dataclass(kw_only=True)
class Subject:
    """The backend under test, in one dtype.

    It makes the runners, engines and models that checks use.
    """

    name: str
    backend: Backend
    dtype: str
    device: int
    ranks: int
    emulate: bool
    plugins: Plugins
    models: Models
    architectures: Collection[str]
    block_size: int = 16
    kernels: Sequence[KernelUsage] = ()
    """The kernels that the backend declares, as they stand after start-up."""
    thorough: bool = False
    deterministic: bool = False
    runners: list[ModelRunner[Any]] = field(default_factory=list)
    """All that this check has made, for counting their kernels' calls."""
    has_replayed: bool | None = None
    """Whether a step of this check came from a graph. Only the shared runner tells."""
    judge: Judge = field(default_factory=Judge)
    cleanup: ExitStack = field(default_factory=ExitStack)

    @property
    def precision(self) -> tuple[str, float]:
        """The type whose limits hold a model's results, and the factor on them.

        They are the dtype and 1, unless a kernel in use states a lower precision.
        """
        return loosest(self.dtype, (one.precision for one in self.kernels if one.in_use))

    @property
    def tolerance(self) -> Tolerance:
        """The errors that are allowed in this dtype."""
        return TOLERANCES[self.precision[0]]

    def limit(self, model: Model) -> float:
        """How far a model's logprobs may be from the reference's, in nats."""
        if model.quantization in ("w8a8", "w4a8"):
            return max(ROUNDED_LOGPROB, self.tolerance.logprob)
        if model.kv_cache_dtype:
            return max(
                TOLERANCES[AS_PRECISE_AS[model.kv_cache_dtype]].logprob, self.tolerance.logprob
            )
        return self.tolerance.real_logprob if model.real else self.tolerance.logprob

    def routing_type(self, model: Model) -> str:
        """The type whose rounding decides which of a model's rows are too near a tie to compare.

        Activations in 8 bits are as precise as bfloat16.
        """
        if model.kv_cache_dtype and self.precision[0] != "bfloat16":
            return AS_PRECISE_AS[model.kv_cache_dtype]
        return "bfloat16" if model.quantization in ("w8a8", "w4a8") else self.precision[0]

    @property
    def block_span(self) -> int:
        """The fewest whole blocks' positions that reach 16. Scripts measure prefixes in these."""
        return -(-16 // self.block_size) * self.block_size

    @property
    def num_blocks(self) -> int:
        """For scripted runs: more slots than 15 bits can count, and a block for each of a crowd."""
        slots = max(-(-33_600 // self.block_size), 300) * self.block_size
        return self.capped("max_cache_slots", slots) // self.block_size

    @property
    def sizes(self) -> Sizes:
        """The sizes for this run, which are larger with `--thorough`."""
        return THOROUGH if self.thorough else USUAL

    @property
    def outlier_peak(self) -> float:
        """Published models reach 10,000 or so, and some that need bfloat16 pass float16's range."""
        return 12_000 if self.dtype == "float16" else 300_000

    def blocks_for(self, positions: int) -> int:
        """A small cache, with room for a few sequences that have so many positions together."""
        return -(-positions // self.block_size) + 8

    def capped(self, limit: str, size: int) -> int:
        """The size, or the backend's stated limit of that name if it is lower."""
        return min(size, getattr(self.backend.capabilities.limits, limit) or size)

    def max_sequences(self, wanted: int) -> int:
        """So many sequences of two tokens in one step, or as many as the stated limits allow."""
        slots_each = -(-2 // self.block_size) * self.block_size
        return min(
            self.capped("max_num_seqs", wanted),
            self.capped("max_num_batched_tokens", 2 * wanted) // 2,
            self.capped("max_cache_slots", slots_each * wanted) // slots_each,
        )

    def skip_beyond_limits(self, config: Mapping[str, Any], **sizes: int) -> None:
        """Skip the check if its model, or a size that it needs, exceeds a stated limit."""
        for name, size in (sizes | {"max_vocab_size": config["vocab_size"]}).items():
            if size > (limit := self.capped(name, size)):
                pytest.skip(f"it needs {size:,}, and the backend states {name}={limit}")
        dims = self.backend.capabilities.limits.head_dims
        for dim in head_sizes(config):
            if dims and dim not in dims:
                pytest.skip(f"it needs {dim}, and the backend states head_dims={dims}")

    @property
    def aim(self) -> Limits:
        """The limits of the backend's own attention kernel, inside which cases are chosen."""
        fitting = [
            one.limits
            for one in self.kernels
            if (one.in_use or is_run_anyway(one))
            and "attention" in one.op
            and self.block_size in (one.limits.block_sizes or [self.block_size])
        ]
        return (
            fitting[-1] if fitting else Limits(head_dims=self.backend.capabilities.limits.head_dims)
        )

    def declares(self, feature: str) -> bool:
        """Whether the backend declares a feature."""
        return feature in self.backend.capabilities.features

    def require(self, feature: str) -> None:
        """Skip the check unless the backend declares a feature."""
        if not self.declares(feature):
            pytest.skip(f"{feature} is not declared")

    def require_invariance(self) -> None:
        """Make later runners and engines batch invariant, or skip the check."""
        if not self.ask_for_invariance():
            pytest.skip("neither batch_invariant nor deterministic is declared")

    def ask_for_invariance(self) -> bool:
        """Make later runners and engines batch invariant; False if the backend cannot be."""
        self.deterministic = self.declares(Feature.DETERMINISTIC) and self.ranks == 1
        return self.deterministic or self.declares(Feature.BATCH_INVARIANT)

    def runner(self) -> ModelRunner[Any]:
        """A new one, with no model."""
        options = RunnerOptions(
            dtype=self.dtype,
            device=self.device,
            deterministic=self.deterministic,
            models=self.plugins.models,
        )
        runner = create_runner(self.backend, options, self.ranks)
        self.cleanup.callback(runner.close)
        self.runners.append(runner)
        return runner

    def spec(self, model: Model, **changes: Any) -> ModelSpec:
        """The usual bounds, within the backend's stated limits."""
        own = model.config["max_position_embeddings"]
        spec = ModelSpec(folder=model.folder, config=model.config, block_size=self.block_size)
        usual: dict[str, Any] = {
            "max_model_len": limit if (limit := self.capped("max_model_len", own)) < own else None,
            "max_num_seqs": self.capped("max_num_seqs", spec.max_num_seqs),
            "max_num_batched_tokens": self.capped(
                "max_num_batched_tokens", spec.max_num_batched_tokens
            ),
        }
        return dataclasses.replace(spec, **usual | changes)

    def kernel_calls(self) -> dict[str, tuple[int, int]]:
        """By kernel, how often this check ran it, and how often its fallback."""
        totals: dict[str, tuple[int, int]] = {}
        for runner in self.runners:
            for one in (
                kernels_of(runner.ops).usage_so_far() if isinstance(runner, OpsRunner) else ()
            ):
                calls, fallbacks = totals.get(one.name, (0, 0))
                totals[one.name] = calls + one.calls, fallbacks + one.fallbacks
        return totals

    def own_ops(self) -> Ops | None:
        """The ops of a new runner in this process, to look at. None if it is not built on them."""
        runner = self.backend.create_runner(RunnerOptions(dtype=self.dtype, device=self.device))
        self.cleanup.callback(runner.close)
        return runner.ops if isinstance(runner, OpsRunner) else None

    def require_graphs(self) -> None:
        """Skip the check unless steps are replayed from graphs.

        The shared runner uses those that its ops make, even if the backend does not declare them.
        """
        ops = self.own_ops()
        if not self.declares(Feature.GRAPHS) and (ops is None or is_default(ops, "make_graphs")):
            pytest.skip("graphs is not declared")
        if ops and (cause := ops.replaced.get("make_graphs")):
            pytest.skip(f"graphs were given up at start-up: {cause}")

    def watch_graphs(self, runner: ModelRunner[Any]) -> None:
        """Fail the check if an open runner has given its graphs up, and note whether it replays.

        The shared runner drops a graph that it finds wrong, so the results would hide the fault.
        """
        if isinstance(runner, ShardedRunner) and self.declares(Feature.GRAPHS):
            state = runner.on_each_rank(graph_state)[0]
        else:
            state = graph_state(runner)
        if state:
            replays, failure = state
            self.has_replayed = self.has_replayed or replays > 0
            if failure:
                self.judge.fail("the graphs", "them to stay in use", failure, _GRAPHS_GIVEN_UP)

    def require_replays(self) -> None:
        """Skip a check of graphs unless the runner was seen to replay one."""
        if self.has_replayed is None:
            pytest.skip("the results were right, but the suite cannot see this runner's graphs")
        if not self.has_replayed:
            pytest.skip("the runner replayed no step of this model")

    def works(self) -> bool:
        """Whether a new runner can still put something on the device."""
        try:
            with self.cleanup:
                if isinstance(runner := self.runner(), OpsRunner):
                    runner.ops.download(runner.ops.upload([np.ones(4, np.float32)]))()
                else:
                    runner.load_model(self.spec(self.model))
        except Exception:
            return False
        return True

    def shadow(self) -> Shadow:
        """A new runner's ops, beside their definition, with the kernels that are run anyway."""
        if not isinstance(runner := self.runner(), OpsRunner):
            pytest.skip(
                "the ops are in the ranks' processes"
                if self.ranks > 1
                else "the backend is not built on Ops"
            )
        for kernel in filter(is_run_anyway, self.kernels):
            kernels_of(runner.ops).use_anyway(kernel.name)
        return Shadow(runner.ops, self.dtype, self.judge, self.block_size, self.aim)

    @cached_property
    def recipe(self) -> Recipe:
        """The first that the backend runs, with heads that its attention kernel takes."""
        runnable = [
            recipe for recipe in RECIPES.values() if recipe.architecture in self.architectures
        ]
        self.judge.require(
            runnable,
            "ModelRunner.architectures",
            "one that the suite knows",
            sorted(self.architectures),
        )
        return self.aimed(runnable[0])

    def aimed(self, recipe: Recipe, head_dim: int | None = None) -> Recipe:
        """The recipe with the nearest heads that the backend's attention kernel takes."""
        heads, kv_heads, dim = recipe.heads
        group = nearest(heads // kv_heads, self.aim.group_sizes)
        aimed = group * kv_heads, kv_heads, nearest(head_dim or dim, self.aim.head_dims)
        return recipe if aimed == recipe.heads else recipe.with_heads(*aimed)

    def family(self, name: str) -> Recipe:
        """A family's recipe, with heads of a size that lies within the backend's stated limits."""
        recipe = ALL_RECIPES[name]
        if "kv_lora_rank" in recipe.config:  # Latent heads have no one size that could change.
            return recipe
        heads, kv_heads, dim = recipe.heads
        taken = nearest(dim, self.backend.capabilities.limits.head_dims)
        return recipe if taken == dim else recipe.with_heads(heads, kv_heads, taken)

    def sparse_family(self, *names: str) -> Recipe:
        """The first of these families with experts that the backend runs. Otherwise it skips.

        In a 16-bit type many rows are near a tie, so the model then has one layer.
        """
        dims, recipes = self.backend.capabilities.limits.head_dims, map(self.family, names)
        for recipe in sorted(recipes, key=lambda one: bool(dims and one.heads[2] not in dims)):
            if recipe.architecture in self.architectures:
                return recipe if self.precision[0] == "float32" else recipe.with_one_sparse_layer()
        lacking = ", ".join(MOE_RECIPES[name].architecture for name in names)
        pytest.skip(f"the backend's architectures lack {lacking}")

    @property
    def model(self) -> Model:
        """The model of the checks that aren't about models."""
        return self.models[self.recipe.but("plain", tie_word_embeddings=False)]

    def model_of(self, recipe: Recipe) -> Model:
        """The recipe's model. The check skips if the backend's limits or ranks rule it out."""
        self.skip_beyond_limits(config := recipe.config)
        heads, kv_heads, _ = recipe.heads
        sizes = heads, config["hidden_size"], config["intermediate_size"]
        if any(size % self.ranks for size in sizes) or (
            kv_heads % self.ranks and self.ranks % kv_heads
        ):
            pytest.skip(f"{self.ranks} ranks cannot share {heads} query and {kv_heads} key heads")
        return self.models[recipe]

    def require_quantization(self, mode: str) -> None:
        """Skip the check unless the backend can round weights in this mode."""
        if mode.endswith("a8"):
            self.require(Feature.INT8_ACTIVATIONS)
        if not self.runner().quantizes:
            pytest.skip("the runner does not set `quantizes`")

    def rounded(self, recipe: Recipe, mode: str) -> Model:
        """The recipe's model, with a reference that is rounded in this backend's groups."""
        self.require_quantization(mode)
        ops = self.own_ops()
        joins = ops is not None and not is_default(ops, "concat_columns")
        sizes = (ops or Ops).quantization_group_sizes
        return rounded_model(self.model_of(recipe), mode, sizes, joins=joins)

    def with_cache(self, model: Model, dtype: str) -> Model:
        """The model, to be run with a narrow cache. The check skips if the backend has none."""
        if not self.runner().narrows_cache:
            pytest.skip("the runner does not set `narrows_cache`")
        if ops := self.own_ops():
            find_routes(ops, ["kv_cache_dtype"])
        narrow = copy.copy(model)
        narrow.name, narrow.kv_cache_dtype = f"{model.name}, with a cache in {dtype}", dtype
        return narrow

    @property
    def poisoned_model(self) -> Model:
        """A tiny model in which one token's embedding is NaN."""
        return self.models[self.recipe.with_poison()]

    @property
    def wide_model(self) -> Model:
        """A model of one layer with a vocabulary as large as a real one."""
        size = self.capped("max_vocab_size", WIDE_VOCAB_SIZE)
        changes = {"vocab_size": size, "num_hidden_layers": 1, "tie_word_embeddings": True}
        return self.models[self.recipe.but(f"{size}-ids", **changes)]

    def llm(self, model: Model | None = None, **options: Any) -> LLM:
        """Start an engine on this backend, which is closed when the check ends."""
        usual: dict[str, Any] = {
            "dtype": self.dtype,
            "deterministic": self.deterministic,
            "tensor_parallel_size": self.ranks,
            "block_size": self.block_size,
            "num_blocks": max(2048 // self.block_size, 24),
            "max_model_len": max(512, 4 * self.block_size),
            "max_num_seqs": 16,
            "max_num_batched_tokens": 64,
        }
        for name in ("max_model_len", "max_num_seqs", "max_num_batched_tokens"):
            usual[name] = self.capped(name, usual[name])
        usual["num_blocks"] = min(usual["num_blocks"], self.num_blocks)
        llm = LLM(
            (model or self.model).folder,
            backend=self.name,
            emulate=self.emulate,
            device=self.device,
            plugins=self.plugins,
            **usual | options,
        )
        self.runners.append(llm.engine.runner)
        return self.cleanup.enter_context(llm)
