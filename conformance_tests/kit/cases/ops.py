"""Inputs for single ops, and playing a script through attention alone."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple, cast

import ml_dtypes  # noqa: F401  Teaches NumPy the name "bfloat16".
import numpy as np
from numpy.typing import NDArray

from conformance_tests.kit.diagnosis.experiments import first_broken_basic
from conformance_tests.kit.judge import Judge, Violation
from conformance_tests.kit.references.shadow import Shadow
from conformance_tests.kit.scripts.script import Blocks, Script, Seq, describe, ints
from fd_backends.contract import (
    AttentionOptions,
    BatchLayout,
    CacheShape,
    HeadNorm,
    Ops,
    RopeOptions,
    Tensor,
)
from fd_backends.kernels.case_inputs import CaseInputs
from fd_backends.kernels.limits import Limits, nearest
from fd_backends.kernels.op_table import OPS

_READS_UNUSED_SLOTS: Final = (
    "The result is NaN, as the slots are that no sequence has written. Either the block table or "
    "`seq_lens` is misread, or a mask multiplies by 0 where it must select."
)


def noise(*shape: int, dtype: str = "float32") -> NDArray[Any]:
    """Standard normal values, seeded by their shape."""
    return np.random.default_rng(shape).standard_normal(shape, np.float32).astype(dtype, copy=False)


def angles(shadow: Shadow, positions: Sequence[int], count: int, scale: float = 1.0) -> Tensor:
    """The rotation of some positions, at `count` of the usual frequencies."""
    frequencies = (10_000 ** -(np.arange(count) / count)).astype(np.float32)
    return shadow.rope_angles(*shadow.upload([ints(positions), frequencies]), scale)


def run_table_cases(
    shadow: Shadow,
    op: str,
    rows: int,
    width: int,
    limits: Limits | None = None,
    options: Sequence[str] = (),
) -> None:
    """Compare an op's cases from the table of ops with the definition, in one size."""
    shadow.judge.scenario = f"the cases of `{op}` on [{rows}, {width}]"
    shadow.judge.scenario += "".join(f", with {name}" for name in options)
    if limits:
        shadow.judge.scenario += f", near the limits {str(limits) or 'of its kernel'}"
    OPS[op].run_cases(CaseInputs(cast(Ops, shadow), rows, width, limits or Limits(), options))


def attention_or_fusion(
    shadow: Shadow,
    qkv: NDArray[Any],
    cache: Any,
    layout: BatchLayout,
    shape: CacheShape,
    options: AttentionOptions,
) -> None:
    """Check `attention`, and a fused `rope_attention` too, with angles that turn nothing."""
    tensor, plan = shadow.activations(qkv), shadow.plan_attention(layout, shape)
    shadow.attention(tensor, cache, plan, options)
    if shadow.fuses("rope_attention"):
        rope = RopeOptions(
            num_heads=options.num_heads,
            num_kv_heads=options.num_kv_heads,
            head_dim=options.head_dim,
            interleaved=False,
        )
        turns = angles(shadow, [0] * len(qkv), options.head_dim // 2)
        shadow.rope_attention(tensor, turns, rope, cache, plan, options)


def attend(
    shadow: Shadow,
    judge: Judge,
    script: Script,
    heads: int | None = None,
    kv_heads: int = 2,
    dim: int | None = None,
    window: int | None = None,
    block_size: int | None = None,
    sharp: bool = False,
    rotation: tuple[RopeOptions, int] | None = None,
    num_blocks: int | None = None,
    edit: Callable[[NDArray[Any]], None] = lambda heads: None,
    **opted: Any,
) -> None:
    """Play a script through attention alone. Sizes left out suit the backend's kernel.

    Every slot holds NaN until the script writes it, unless `num_blocks` asks for a large cache.
    `edit` may change each step's random input, as [rows, heads, head_dim]. `opted` are opt-in
    fields of `AttentionOptions`.
    """
    heads = heads or kv_heads * nearest(2, shadow.aim.group_sizes)
    dim, block_size = dim or nearest(16, shadow.aim.head_dims), block_size or shadow.block_size
    options = AttentionOptions(
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=dim,
        scale=(256 if sharp else 1.5) * (dim + opted.get("latent_dim", 0)) ** -0.5,
        sliding_window=window,
        **opted,
    )
    about = (
        f"{heads} query and {kv_heads} key heads of {dim}, blocks of {block_size}, window {window}"
    )
    about = f"{judge.scenario}, blocks of {block_size}" if rotation else about
    about += "".join(f", with {name}" for name in opted)
    shape = CacheShape(
        block_size=block_size,
        num_kv_heads=kv_heads,
        head_dim=dim,
        latent_dim=options.latent_dim,
        kv_cache_dtype=options.kv_cache_dtype,
    )
    case = _AttentionCase(about, shape, options, rotation, _make_whole if sharp else edit)

    def passes(simpler: Script, blocks: int) -> bool:
        try:
            case.play(shadow.afresh(), simpler, blocks, unused=0.0)
        except Exception:
            return False
        return True

    lengths = [seq.length for seq in {part.seq for step in script for part in step}]
    usual = 4 + sum(-(-length // block_size) for length in lengths)
    try:
        case.play(shadow, script, num_blocks or usual, unused=None if num_blocks else np.nan)
    except Violation as violation:
        basic = first_broken_basic(block_size, passes)
        if basic and "block table" in basic.hint:
            violation.hint = basic.hint
        elif not violation.hint and violation.actual.startswith("nan"):
            violation.hint = "" if sharp else _READS_UNUSED_SLOTS
        raise


def _make_whole(heads: NDArray[Any]) -> None:
    heads.round(out=heads)  # Whole scores are exact in every dtype.


class _AttentionCase(NamedTuple):
    """One kind of attention to check: its heads, options, rotation and unusual inputs."""

    about: str
    shape: CacheShape
    options: AttentionOptions
    rotation: tuple[RopeOptions, int] | None
    edit: Callable[[NDArray[Any]], None]

    def play(
        self, shadow: Shadow, script: Script, num_blocks: int, *, unused: float | None
    ) -> None:
        """Run a script's steps through the backend's attention and through the definition.

        Every slot first gets the value `unused`. With None, it holds whatever its memory held.
        """
        judge, shape, options = shadow.judge, self.shape, self.options
        size = shape.block_size
        width = sum(options.qkv_widths)
        heads = (1, width) if shape.latent_dim else (width // shape.head_dim, shape.head_dim)
        cache = shadow.allocate_cache(shape, num_blocks)
        slots = f"{num_blocks * size:,} slots"
        if unused is not None:
            slots = f"{'NaN' if np.isnan(unused) else unused} in unused slots"
            judge.scenario = f"{self.about}; filling the cache, for {slots}"
            self._fill(shadow, cache.actual, num_blocks, unused)
        blocks = Blocks(size, num_blocks, script)
        for number, parts in enumerate(script, 1):
            judge.scenario = f"{self.about}, {slots}; {describe(script[:number])}"
            layout = blocks.layout(parts)
            rows = len(layout.positions)
            values = np.random.default_rng(number).standard_normal((rows, *heads), np.float32)
            self.edit(values)
            qkv = shadow.activations(values.reshape(rows, -1))
            plan = shadow.plan_attention(layout, shape)
            if self.rotation:
                turns = angles(shadow, layout.positions.tolist(), self.rotation[1])
                shadow.rope_attention(qkv, turns, self.rotation[0], cache, plan, options)
            else:
                shadow.attention(qkv, cache, plan, options)

    def _fill(self, shadow: Shadow, cache: Any, num_blocks: int, value: float) -> None:
        """Short sequences do it, so that the cost does not grow as the cache's square."""
        shape, size = self.shape, self.shape.block_size
        each = -(-256 // size)
        tables = [[*range(num_blocks)[at : at + each]] for at in range(0, num_blocks, each)]
        parts = [Seq("filler", len(table) * size, blocks=table)[:] for table in tables]
        plan = shadow.ops.plan_attention(Blocks(size, num_blocks).layout(parts), shape)
        width = sum(self.options.qkv_widths)
        [rows] = shadow.upload([np.zeros(num_blocks * size, np.int32)])
        filler = shadow.ops.take_rows(shadow.activations(np.full((1, width), value)), rows)
        shadow.ops.attention(filler, cache, plan, shadow.for_backend(self.options))


def far_blocks(block_size: int, num_blocks: int) -> list[int]:
    """The first of each of some pairs of blocks, which coincide if an index loses its high bits."""
    firsts = [1, *(1 + 2**power // block_size for power in range(12, 32))]
    firsts += [1 + 2**power for power in range(8, 32)]
    chosen = [first for first in sorted({*firsts}) if first + 3 < num_blocks] + [num_blocks - 2]
    return [first for first, after in itertools.pairwise([*chosen, 1 << 40]) if first + 1 < after]


def far_block_script(block_size: int, num_blocks: int) -> Script:
    """A sequence in each pair of `far_blocks`. All are written before any is read back."""
    seqs = [
        Seq(f"blocks {first + 1},{first}", block_size + 3, blocks=[first + 1, first])
        for first in far_blocks(block_size, num_blocks)
    ]
    return [
        [seq[:block_size] for seq in seqs],
        [seq[block_size : block_size + 2] for seq in seqs],
        [seq[block_size + 2] for seq in seqs],
    ]


def rope_options(
    shadow: Shadow,
    heads: int,
    kv_heads: int,
    dim: int,
    *,
    normed: bool = False,
    interleaved: bool = False,
) -> RopeOptions:
    """The options of a rotation, with seeded weights for the heads' norms if it is `normed`."""
    weights = [shadow.weight("norm", part) for part in 1 + noise(2, dim) / 4]
    return RopeOptions(
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=dim,
        interleaved=interleaved,
        norm=HeadNorm(query=weights[0], key=weights[1], eps=1e-6) if normed else None,
    )
