"""Why one op's result is wrong: the usual mistake that reproduces it, or where its errors lie."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import CacheShape
from fd_backends.contract.opt_in import opt_in_fields, options_set_in

ASSUMED_SIZE: Final = "Look for a size that the kernel assumes."
REUSED_BUFFER: Final = (
    "The op returns a buffer that it uses again. Its caller may still need the earlier result, so "
    "give each call a new tensor."
)
WRITTEN_INPUT: Final = (
    "The op writes to its input, or its result lies in a buffer that it has returned before. Its "
    "caller may still need that tensor, so give each call a new one."
)
_CACHE_FIELDS: Final = [field.name for field in opt_in_fields(CacheShape)]
"""No op could run without these options, since the cache is laid out for them."""


def usual_mistakes(op: str, args: tuple[Any, ...]) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """Each mistake in words, with the arguments for which the definition would make it."""
    for at, arg in enumerate(args):
        for field in opt_in_fields(arg):
            if field.name in options_set_in(arg) and field.name not in _CACHE_FIELDS:
                unset = replace(arg, **{field.name: field.default})
                words = f"`{type(arg).__name__}.{field.name}` is ignored, though it is claimed."
                yield words, (*args[:at], unset, *args[at + 1 :])
    if op in ("linear", "logits") and args[1].bias is not None:
        x, weight = args
        yield (
            "The result is the product without its bias. `load_weight` must keep "
            f"`WeightSource.bias`, and `{op}` must add it.",
            (x, weight._replace(bias=None)),
        )
        yield "The bias is added twice.", (x, weight._replace(bias=2 * weight.bias))
    elif op in ("quantized_linear", "quantized_logits", "quantized_embed"):
        yield from ((words, (args[0], wrong)) for words, wrong in _misread(args[1]))
    elif op == "gated_silu":
        swapped = np.roll(args[0], args[0].shape[1] // 2, axis=1)
        yield "The halves are swapped: the gate comes first.", (swapped,)
    elif op == "add_rms_norm":
        x, residual, weight, eps = args
        yield "The residual is not added.", (x, None, weight, eps)
        for usual in (1e-5, 1e-6, 0):
            yield f"The op's `eps` is ignored, and {usual:g} is used.", (x, residual, weight, usual)
    elif op == "select_experts":
        x, router, options = args
        yield "The correction bias is ignored.", (x, router._replace(bias=None), options)
        for option, mistaken in (
            ("renormalize", not options.renormalize),
            ("scale", 1.0),
            ("top_groups", options.num_groups),
            ("scoring", "softmax"),
        ):
            other = replace(options, **{option: mistaken})
            yield f"`RouterOptions.{option}` is ignored.", (x, router, other)
    elif op == "add_weighted":
        yield "The shared expert is not added.", (args[0], 0 * args[1], None)
        yield "The shared expert's weights are ignored.", (*args[:2], None)
    elif op == "rope_angles":
        yield "The op's `scale` is ignored.", (*args[:2], 1.0)
    elif op == "rope":
        *tensors, options = args
        other = replace(options, interleaved=not options.interleaved)
        yield "The wrong pairs are turned: see `RopeOptions.interleaved`.", (*tensors, other)
        yield "`RopeOptions.norm` is ignored.", (*tensors, replace(options, norm=None))
    elif op in ("attention", "rope_attention"):
        *tensors, options = args
        if window := options.sliding_window:
            yield (
                "The sliding window is ignored.",
                (*tensors, replace(options, sliding_window=None)),
            )
            for other in filter(None, (window - 1, window + 1)):
                yield (
                    "The sliding window is off by one. It counts the row's own position.",
                    (*tensors, replace(options, sliding_window=other)),
                )
        usual = replace(options, scale=options.head_dim**-0.5)
        yield "`AttentionOptions.scale` is ignored.", (*tensors, usual)


def _misread(weight: Any) -> Iterator[tuple[str, Any]]:
    """A `PackedWeight` as each of the usual mistakes would read it."""
    codes, scales, zeros = weight.codes, weight.scales, weight.zeros
    if weight.format.bits == 4:
        neighbours = codes.reshape(len(codes), -1, 2)[..., ::-1].reshape(codes.shape)
        for swapped in (neighbours, codes << 4 | codes >> 4):
            yield "The two codes of a byte are swapped.", weight._replace(codes=swapped)
    points = np.full(scales.shape, weight.format.zero) if zeros is None else zeros
    for step in (-1, 1):
        yield "The zero point is off by one.", weight._replace(zeros=points + np.float32(step))
        yield (
            "Each group has its neighbour's scale.",
            weight._replace(scales=np.roll(scales, step, 1)),
        )
    yield "Scales lose their sign. They may be negative.", weight._replace(scales=abs(scales))
    yield "The groups' own zero points are ignored.", weight._replace(zeros=None)
    yield "`QuantizedSource.places` is ignored.", weight._replace(places=None)
    yield "`QuantizedSource.bias` is ignored.", weight._replace(bias=None)
    unrounded = replace(weight.format, int8_activations=False)
    yield "`QuantizedFormat.int8_activations` is ignored.", weight._replace(format=unrounded)


def place_of_errors(wrong: NDArray[np.bool_], positions: NDArray[Any] | None) -> str:
    """Errors that begin at some row, column or position point to a size that the kernel assumes."""
    if wrong.ndim != 2:
        return ""
    rows, columns = np.flatnonzero(wrong.any(axis=1)), np.flatnonzero(wrong.any(axis=0))
    if positions is not None and (first := positions[rows].min()) > max(15, positions.min()):
        return f"Every row before position {first:,} is right. {ASSUMED_SIZE}"
    for name, found, total in (("row", rows, len(wrong)), ("column", columns, wrong.shape[1])):
        if found[0] >= 16 and 2 * len(found) > total - found[0]:
            return f"Every {name} before {name} {found[0]:,} is right. {ASSUMED_SIZE}"
    return ""
