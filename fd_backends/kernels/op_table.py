"""The table of ops: one entry for each method of `Ops`, with its cases, its limits and its cost.

The conformance suite, the kernels' self-tests and the workbench know an op only by its entry.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Final, Literal, get_type_hints

from fd_backends.contract import Ops, Tensor
from fd_backends.contract.opt_in import opt_in_fields
from fd_backends.kernels import attention_cases, general_cases, op_cases, op_costs, recurrent_cases
from fd_backends.kernels.case_inputs import CaseInputs
from fd_backends.kernels.op_costs import Cost

_ROWS: Final = ("dtypes", "max_rows", "min_rows")
_MATRIX: Final = (*_ROWS, "width_multiple")
_PRODUCT: Final = (*_MATRIX, "output_multiple", "bias")
_ROUTED: Final = (*_MATRIX, "max_experts", "max_top_k")
_EXPERTS: Final = (*_ROUTED, "intermediate_multiple")
_FORMATS: Final = ("codes", "weight_group_sizes", "zero_points", "act_order", "int8_activations")
_HEADS: Final = ("dtypes", "max_rows", "head_dims", "group_sizes")
_PAGED: Final = (*_HEADS, "block_sizes", "max_context", "sliding_window", "decode_only")
_ONE_FLOP_PER_VALUE: Final = op_costs.per_value(flops=1)
_COPY: Final = op_costs.per_value(flops=0)


@dataclass(frozen=True, kw_only=True, slots=True)
class OpEntry:
    """Describes one method of `Ops`. The defaults suit an op from activations to activations."""

    cases: Callable[[Ops, CaseInputs], Iterable[Tensor]] | None = None
    """Calls the op in each of its variations, and gives every result. A declared kernel's self-test
    runs them. So does the check `ops.<name>`, which the suite makes from them."""
    limits: tuple[str, ...] = _MATRIX
    """The fields of `Limits` that a kernel may state. With none, no kernel can be declared."""
    cost: Cost | None = _ONE_FLOP_PER_VALUE
    """A call's bytes and arithmetic. With None, the workbench does not time it."""
    inputs: int = 1
    """How many of its first arguments are activations or logits, or lists of them."""
    precision: Literal["dtype", "float32", "exact"] = "dtype"
    """How near the definition's its results must be: within rounding in the type that the backend
    computes in, within rounding in float32, or equal."""
    optional: bool = False
    """True if its default only raises, so that a backend may lack it."""
    on_demand: bool = False
    """True if only some models call it, though it is not `optional`. The kernels of both kinds of
    op are self-tested only when a model needs them."""
    collective: bool = False
    """True if all ranks must call it together."""
    shadow: Literal["compare", "handle", "pass"] = "compare"
    """What the suite does with each call that a check or a failing model makes: compare it with the
    definition, make the definition's own handle beside the backend's, or just pass it on."""
    own_checks: bool = False
    """True if `conformance_tests/ops` has checks written for it, so that none is made."""
    has_state: bool = False
    """True if a call advances a recurrent state, so that it cannot be repeated."""
    prepared_by: tuple[str, ...] = ()
    """The methods that make its plans. Where an opt-in option sends its calls to a base class,
    these come from that class too."""
    reads: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The methods whose handles it looks inside. A base class cannot take its calls from a class
    that overrides one of them, unless that class also overrides the accessors named with it."""

    def run_cases(self, make: CaseInputs) -> list[Tensor]:
        """Run the cases on `make.ops`, and return their results."""
        assert self.cases is not None
        return [*self.cases(make.ops, make)]


def _checked(**fields: Any) -> OpEntry:
    """An op with checks of its own. Without cases, it can have no declared kernel."""
    if "cases" not in fields:
        fields["limits"] = ()
    return OpEntry(own_checks=True, **fields)


def _sampling(cases: Any, cost: Cost) -> OpEntry:
    """Rounding may change a drawn token, so the suite has its own oracle for these."""
    return _checked(cases=cases, limits=_ROWS, cost=cost, precision="float32", shadow="pass")


def _attention(cases: Any) -> OpEntry:
    return _checked(
        cases=cases,
        limits=_PAGED,
        cost=op_costs.attention,
        prepared_by=("plan_attention", "upload_step", "make_graphs"),
        reads={"allocate_cache": ("write_kv_slots", "read_kv_slots"), "load_parameter": ()},
    )


def _quantized(cases: Any, limits: tuple[str, ...], cost: Cost, **fields: Any) -> OpEntry:
    return _checked(cases=cases, limits=(*limits, *_FORMATS), cost=cost, on_demand=True, **fields)


def _collective(name: str) -> OpEntry:
    return _checked(cases=op_cases.collective(name), cost=None, shadow="pass", collective=True)


_PLUMBING: Final = OpEntry(limits=(), cost=None, shadow="pass")
_HANDLE: Final = OpEntry(limits=(), cost=None, shadow="handle")
_OPTIONAL_HANDLE: Final = OpEntry(limits=(), cost=None, shadow="handle", optional=True)

OPS: Final[Mapping[str, OpEntry]] = {
    # Memory
    "upload": _PLUMBING,
    "download": _PLUMBING,
    "wait_for_device": _PLUMBING,
    "load_weight": _HANDLE,
    "cache_block_bytes": _PLUMBING,
    "allocate_cache": _HANDLE,
    "view_cache": OpEntry(cases=attention_cases.view_cache, limits=(), cost=None, shadow="handle"),
    "free_memory": _PLUMBING,
    "peak_memory": _PLUMBING,
    "move_weight": _PLUMBING,
    "release_memory": _PLUMBING,
    "allocate_host": _PLUMBING,
    "warm_up": _PLUMBING,
    "close": _PLUMBING,
    # Rows
    "take_rows": _checked(cases=op_cases.take_rows, cost=op_costs.gather, precision="exact"),
    "carry_tokens": _checked(
        cases=op_cases.carry_tokens, limits=("dtypes",), cost=None, precision="exact"
    ),
    # Model
    "embed": _checked(
        cases=lambda ops, make: [make.activations()], limits=_ROWS, cost=op_costs.gather, inputs=0
    ),
    "linear": _checked(cases=op_cases.linear, limits=_PRODUCT, cost=op_costs.product()),
    "logits": _checked(
        cases=op_cases.logits, limits=_PRODUCT, cost=op_costs.product(result_bytes=4)
    ),
    "add_rms_norm": _checked(
        cases=op_cases.add_rms_norm, cost=op_costs.per_value(flops=4), inputs=2
    ),
    "gated_silu": _checked(
        cases=lambda ops, make: [ops.gated_silu(make.activations())],
        cost=op_costs.per_value(flops=2),
    ),
    "rope_angles": _checked(
        cases=attention_cases.rope_angles,
        limits=("dtypes", "max_rows"),
        cost=op_costs.rope_angles,
        inputs=0,
        precision="float32",
    ),
    "rope": _checked(
        cases=attention_cases.rope,
        limits=_HEADS,
        cost=op_costs.per_value(flops=3),
        reads={"load_weight": ()},
    ),
    "plan_attention": _HANDLE,
    "attention": _attention(attention_cases.attention),
    # Ops that only some models need
    "scale_activations": OpEntry(cases=op_cases.scale_activations, optional=True),
    "load_router": _OPTIONAL_HANDLE,
    "load_experts": _OPTIONAL_HANDLE,
    "move_expert_weight": _PLUMBING,
    "select_experts": _checked(
        cases=op_cases.select_experts,
        limits=_ROUTED,
        cost=op_costs.product(result_bytes=4),
        precision="float32",
        optional=True,
        reads={"load_router": (), "load_parameter": ()},
    ),
    "apply_experts": _checked(
        cases=op_cases.apply_experts,
        limits=_EXPERTS,
        cost=op_costs.experts,
        optional=True,
        reads={"load_experts": ()},
    ),
    "add_weighted": OpEntry(
        cases=op_cases.add_weighted, cost=op_costs.per_value(flops=2), inputs=2, optional=True
    ),
    "join_columns": _checked(
        cases=op_cases.join_columns, limits=_ROWS, cost=None, precision="exact", optional=True
    ),
    # General ops
    "load_parameter": _OPTIONAL_HANDLE,
    "move_parameter": _PLUMBING,
    "split_columns": OpEntry(
        cases=general_cases.split_columns, cost=_COPY, precision="exact", optional=True
    ),
    "concat_columns": OpEntry(
        cases=general_cases.concat_columns, cost=_COPY, precision="exact", optional=True
    ),
    "activate": OpEntry(cases=general_cases.activate, optional=True),
    "multiply": OpEntry(cases=general_cases.multiply, inputs=2, optional=True),
    "grouped_rms_norm": OpEntry(
        cases=general_cases.grouped_rms_norm, cost=op_costs.per_value(flops=4), optional=True
    ),
    "linear_per_head": OpEntry(
        cases=general_cases.linear_per_head, cost=op_costs.product(), optional=True
    ),
    # Recurrent layers
    "allocate_states": _OPTIONAL_HANDLE,
    "plan_states": _OPTIONAL_HANDLE,
    "causal_conv": OpEntry(
        cases=recurrent_cases.causal_conv,
        limits=("dtypes", "width_multiple"),
        cost=op_costs.per_value(flops=10),
        optional=True,
        has_state=True,
    ),
    "gated_delta_rule": OpEntry(
        cases=recurrent_cases.gated_delta_rule,
        limits=("dtypes", "head_dims"),
        cost=recurrent_cases.delta_rule_cost,
        inputs=2,
        optional=True,
        has_state=True,
    ),
    "gated_rms_norm": OpEntry(
        cases=recurrent_cases.gated_rms_norm,
        cost=op_costs.per_value(flops=6),
        inputs=2,
        optional=True,
    ),
    "make_state_stager": _PLUMBING,
    # Quantized weights
    "round_weights": _checked(
        cases=op_cases.round_weights,
        limits=("dtypes",),
        cost=None,
        precision="exact",
        on_demand=True,
        shadow="pass",
    ),
    "nearest_format": _PLUMBING,
    "load_quantized": _HANDLE,
    "move_quantized_weight": _PLUMBING,
    "quantized_embed": _quantized(op_cases.quantized_embed, _ROWS, op_costs.gather, inputs=0),
    "quantized_linear": _quantized(op_cases.quantized_linear, _PRODUCT, op_costs.product()),
    "quantized_logits": _quantized(
        op_cases.quantized_logits, _PRODUCT, op_costs.product(result_bytes=4)
    ),
    "apply_quantized_experts": _quantized(
        op_cases.apply_quantized_experts, _EXPERTS, op_costs.experts, reads={"load_quantized": ()}
    ),
    # Fusions
    "upload_step": OpEntry(limits=(), cost=op_costs.upload_step, inputs=0, shadow="pass"),
    "rope_attention": _attention(attention_cases.rope_attention),
    "make_graphs": OpEntry(limits=("dtypes",), cost=None, shadow="pass"),
    "compile": _PLUMBING,
    # Collectives
    "join_ranks": _PLUMBING,
    "all_reduce": _collective("all_reduce"),
    "all_gather": _collective("all_gather"),
    "own_columns": _collective("own_columns"),
    # Sampling
    "edit_logits": _sampling(op_cases.edit_logits, op_costs.per_logit(passes=2, flops=0)),
    "draw": _sampling(op_cases.draw, op_costs.per_logit(passes=1, flops=3)),
    "logprobs": _sampling(op_cases.logprobs, op_costs.per_logit(passes=1, flops=3)),
}


def _ops_by_option() -> dict[str, tuple[str, ...]]:
    found: dict[str, tuple[str, ...]] = {}
    # `view_cache` needs no route: it goes out of use with the `allocate_cache` that it belongs to.
    routed = (op for op in OPS if op != "view_cache")
    for op in sorted(routed, key=lambda op: OPS[op].shadow != "compare"):
        for kind in get_type_hints(getattr(Ops, op)).values():
            for option in opt_in_fields(kind):
                found[option.name] = (*found.get(option.name, ()), op)
    return found


OPS_BY_OPTION: Final[Mapping[str, tuple[str, ...]]] = _ops_by_option()
"""Each opt-in option, with the ops whose arguments hold it. It is read from their signatures.

Ops that compute come before those that prepare, since the first one gives the route its name."""


def tensors_in(value: Any) -> list[Tensor]:
    """List the tensors in an op's inputs or result, which may be one, several, or None."""
    if type(value) in (list, tuple):
        return [tensor for part in value for tensor in tensors_in(part)]
    return [] if value is None else [value]
