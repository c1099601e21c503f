"""`Subject`: one backend in one dtype, and the things that a check can have it make."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pytest

from conformance_tests.kit.judge import Judge
from conformance_tests.kit.models import Model, Models
from conformance_tests.kit.recipes import RECIPES, WIDE_VOCAB_SIZE, Recipe
from conformance_tests.kit.shadow import Shadow
from conformance_tests.kit.tolerances import TOLERANCES, Tolerance
from fd_backends import LLM
from fd_backends.contract import Backend, Feature, ModelRunner, RunnerOptions
from fd_backends.distributed.sharded import create_runner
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
    deterministic: bool = False
    judge: Judge = field(default_factory=Judge)
    cleanup: ExitStack = field(default_factory=ExitStack)

    @property
    def tolerance(self) -> Tolerance:
        return TOLERANCES[self.dtype]

    def limit(self, model: Model) -> float:
        return self.tolerance.real_logprob if model.real else self.tolerance.logprob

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
        return runner

    def shadow(self) -> Shadow:
        """A new runner's ops, beside their definition."""
        if not isinstance(runner := self.runner(), OpsRunner):
            pytest.skip(
                "the ops are in the ranks' processes"
                if self.ranks > 1
                else "the backend is not built on Ops"
            )
        return Shadow(runner.ops, self.dtype, self.judge)

    @cached_property
    def architectures(self) -> frozenset[str]:
        return frozenset(self.runner().architectures)

    @cached_property
    def recipe(self) -> Recipe:
        runnable = [
            recipe for recipe in RECIPES.values() if recipe.architecture in self.architectures
        ]
        self.judge.require(
            runnable,
            "ModelRunner.architectures",
            "one that the suite knows",
            sorted(self.architectures),
        )
        return runnable[0]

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
            "num_blocks": 128,
            "max_model_len": 512,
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
        return self.cleanup.enter_context(llm)
