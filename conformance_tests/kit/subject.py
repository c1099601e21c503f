"""`Subject`: one backend in one dtype, and the things that a check can have it make."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pytest

from conformance_tests.kit.judge import Judge
from conformance_tests.kit.models import Model, Models
from conformance_tests.kit.recipes import RECIPES, WIDE_VOCAB_SIZE, Recipe
from conformance_tests.kit.shadow import Shadow
from conformance_tests.kit.tolerances import TOLERANCES, Tolerance
from fd_backends import LLM
from fd_backends.contract import Backend, Feature, ModelRunner, ModelSpec, RunnerOptions
from fd_backends.distributed.sharded import create_runner
from fd_backends.kernels import KernelUsage, Limits, kernels_of
from fd_backends.kernels.limits import nearest
from fd_backends.plugins import Plugins
from fd_backends.runner import OpsRunner


@dataclass(kw_only=True)
class Subject:
    name: str
    backend: Backend
    dtype: str
    device: int
    ranks: int
    emulate: bool
    plugins: Plugins
    models: Models
    block_size: int = 16
    kernels: Sequence[KernelUsage] = ()
    """The kernels that the backend declares, as they stand after start-up."""
    deterministic: bool = False
    runners: list[ModelRunner[Any]] = field(default_factory=list)
    """All that this check has made, for counting their kernels' calls."""
    judge: Judge = field(default_factory=Judge)
    cleanup: ExitStack = field(default_factory=ExitStack)

    @property
    def tolerance(self) -> Tolerance:
        return TOLERANCES[self.dtype]

    def limit(self, model: Model) -> float:
        return self.tolerance.real_logprob if model.real else self.tolerance.logprob

    @property
    def block_span(self) -> int:
        """The fewest whole blocks' positions that reach 16. Scripts measure prefixes in these."""
        return -(-16 // self.block_size) * self.block_size

    @property
    def num_blocks(self) -> int:
        """For scripted runs: more slots than 15 bits can count, and a block for each of a crowd."""
        return max(-(-33_600 // self.block_size), 300)

    @property
    def aim(self) -> Limits:
        """The limits of the backend's own attention kernel, inside which cases are chosen."""
        fitting = [
            one.limits
            for one in self.kernels
            if one.in_use
            and "attention" in one.op
            and self.block_size in (one.limits.block_sizes or [self.block_size])
        ]
        return fitting[-1] if fitting else Limits()

    def declares(self, feature: str) -> bool:
        return feature in self.backend.capabilities.features

    def ask_for_invariance(self) -> bool:
        """Make later runners and engines batch invariant; False if the backend cannot be."""
        self.deterministic = self.declares(Feature.DETERMINISTIC) and self.ranks == 1
        return self.deterministic or self.declares(Feature.BATCH_INVARIANT)

    def runner(self) -> ModelRunner[Any]:
        """A new one, with no model."""
        options = RunnerOptions(
            dtype=self.dtype, device=self.device, deterministic=self.deterministic
        )
        runner = create_runner(self.backend, options, self.ranks)
        self.cleanup.callback(runner.close)
        self.runners.append(runner)
        return runner

    def kernel_calls(self) -> dict[str, tuple[int, int]]:
        """By kernel, how often this check ran it, and how often its fallback."""
        totals: dict[str, tuple[int, int]] = {}
        for runner in self.runners:
            for one in kernels_of(runner.ops).usage() if isinstance(runner, OpsRunner) else ():
                calls, fallbacks = totals.get(one.name, (0, 0))
                totals[one.name] = calls + one.calls, fallbacks + one.fallbacks
        return totals

    def graphs_given_up(self) -> str | None:
        """Why a runner gives its graphs up at start-up, if it does."""
        runner = self.backend.create_runner(RunnerOptions(dtype=self.dtype, device=self.device))
        self.cleanup.callback(runner.close)
        return runner.ops.replaced.get("make_graphs") if isinstance(runner, OpsRunner) else None

    def works(self) -> bool:
        """Whether a new runner can still put something on the device."""
        try:
            with self.cleanup:
                if isinstance(runner := self.runner(), OpsRunner):
                    runner.ops.download(runner.ops.upload([np.ones(4, np.float32)]))()
                else:
                    folder, config = self.model.folder, self.model.config
                    runner.load_model(
                        ModelSpec(folder=folder, config=config, block_size=self.block_size)
                    )
        except Exception:
            return False
        return True

    def shadow(self) -> Shadow:
        """A new runner's ops, beside their definition."""
        if not isinstance(runner := self.runner(), OpsRunner):
            pytest.skip(
                "the ops are in the ranks' processes"
                if self.ranks > 1
                else "the backend is not built on Ops"
            )
        return Shadow(runner.ops, self.dtype, self.judge, self.block_size, self.aim)

    @cached_property
    def architectures(self) -> frozenset[str]:
        return frozenset(self.runner().architectures)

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
        config = runnable[0].config
        heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        usual = config.get("head_dim") or config["hidden_size"] // heads, heads // kv_heads
        dim, group = nearest(usual[0], self.aim.head_dims), nearest(usual[1], self.aim.group_sizes)
        if (dim, group) == usual:
            return runnable[0]
        return runnable[0].with_heads(group * kv_heads, kv_heads, dim)

    @property
    def model(self) -> Model:
        """The model of the checks that aren't about models."""
        return self.models[self.recipe.but("plain", tie_word_embeddings=False)]

    @property
    def poisoned_model(self) -> Model:
        return self.models[self.recipe.with_poison()]

    @property
    def wide_model(self) -> Model:
        return self.models[
            self.recipe.but(
                "wide", vocab_size=WIDE_VOCAB_SIZE, num_hidden_layers=1, tie_word_embeddings=True
            )
        ]

    def llm(self, model: Model | None = None, **options: Any) -> LLM:
        usual = {
            "dtype": self.dtype,
            "deterministic": self.deterministic,
            "tensor_parallel_size": self.ranks,
            "block_size": self.block_size,
            "num_blocks": max(2048 // self.block_size, 24),
            "max_model_len": max(512, 4 * self.block_size),
            "max_num_seqs": 16,
            "max_num_batched_tokens": 64,
        }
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
