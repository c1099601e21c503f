"""Which checks exercise each feature. A feature that none of them ran is "not checked"."""

from __future__ import annotations

from typing import Final, Literal, NamedTuple

_INVARIANCE: Final = (
    "runner.batch_invariance",
    "runner.batch_invariance_of_experts",
    "runner.batch_invariance_when_quantized",
    "runner.batch_invariance_in_a_long_context",
)
CHECKS_OF_FEATURE: Final = {
    "batch_invariant": _INVARIANCE,
    "deterministic": (*_INVARIANCE, "ops.deterministic_ops"),
    "graphs": (
        "engine.declared_option[graphs]",
        "engine.graphs",
        "ranks.graphs",
        "runner.graphs",
        "runner.graphs_by_batch_size",
        "runner.graphs_by_context_length",
    ),
    "int8_activations": (
        "ops.quantized_linear[w8a8]",
        "ops.quantized_linear[w4a8]",
        "runner.activations_are_rounded",
        "runner.rounded_weights[w8a8]",
        "runner.rounded_weights[w4a8]",
    ),
    "num_threads": ("engine.declared_option[num_threads]",),
    "overlap": ("runner.overlap", "engine.declared_option[overlap]"),
    "tensor_parallel": ("ranks",),
    "weight_update": (
        "engine.weight_update",
        "engine.sleep_and_wake_up",
        "engine.updates_and_sleep",
        "engine.updates_and_sleep_at_size",
        "engine.updates_and_sleep_in_a_long_context",
    ),
}
"""As `--check` names them. Stored reports are read by these names too, so keep the old ones."""


class FeatureResult(NamedTuple):
    """What a run showed of one declared feature."""

    name: str
    outcome: Literal["passed", "failed", "not checked"]
    reason: str = ""
    """Why it was not checked."""

    def __str__(self) -> str:
        return self.name if self.outcome == "passed" else f"{self.name} ({self.outcome})"
