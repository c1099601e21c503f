"""Choosing the instruction set. A variant must agree with the baseline before it is used."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import logging
import os
from collections.abc import Callable
from typing import Any, get_args

import _fd_backends_cpu as native
import ml_dtypes  # noqa: F401  Teaches NumPy the name "bfloat16".
import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import (
    GGUF_TYPES,
    MXFP4,
    Activation,
    AttentionOptions,
    BackendUnavailableError,
    BatchLayout,
    CacheShape,
    ClampedSwiglu,
    DeltaRuleOptions,
    DrawSettings,
    ExpertOptions,
    KvCacheDtype,
    LogitEdits,
    LogprobQuery,
    NormOptions,
    QuantizedFormat,
    QuantizedRows,
    QuantizedSource,
    RopeOptions,
    StateSlots,
    Tensor,
    TokenMasks,
    WeightSource,
)
from fd_backends_cpu.ops import CpuOps

logger = logging.getLogger("fd_backends.cpu")

_VARIABLE = "FD_BACKENDS_CPU_VARIANT"


def choose_variant() -> str:
    """Choose the widest instruction set whose kernels this processor runs correctly.

    The environment variable `FD_BACKENDS_CPU_VARIANT` can name another.
    """
    runnable: list[str] = native.variants()
    if named := os.environ.get(_VARIABLE):
        if named not in runnable:
            raise BackendUnavailableError(
                f"{_VARIABLE}={named}, but this processor runs only {', '.join(runnable)}"
            )
        if not _agrees_with_baseline(named):
            raise BackendUnavailableError(f"{_VARIABLE}={named}, which disagrees with the baseline")
        return named
    return next(variant for variant in runnable if _agrees_with_baseline(variant))


@functools.cache
def _agrees_with_baseline(variant: str) -> bool:
    if variant == "baseline":
        return True
    expected = _exercise("baseline")
    for op, actual in _exercise(variant).items():
        if not np.allclose(actual, expected[op], rtol=1e-4, atol=1e-4):
            logger.warning(
                "the %s kernels are not used: their %s disagrees with the baseline", variant, op
            )
            return False
    return True


def _exercise(variant: str) -> dict[str, NDArray[Any]]:
    """Run every kernel on seeded data, at sizes that leave partial vectors, tiles and spans."""
    ops = CpuOps(variant, 1)
    random = np.random.default_rng(0)

    def noise(*shape: int) -> Tensor:
        return ops.upload([random.standard_normal(shape, np.float32)])[0]

    results = _exercise_weights(ops, random)
    results |= _exercise_quantized(ops, random)
    results |= _exercise_gguf(ops, random)
    results |= _exercise_experts(ops, random)
    results["gated_silu"] = ops.gated_silu(noise(3, 74))
    results["add_weighted"] = ops.add_weighted(noise(3, 37), noise(3, 37), noise(3, 1))
    results["add_rms_norm"] = ops.add_rms_norm(noise(3, 37), noise(3, 37), noise(37), 1e-5)[0]
    options = RopeOptions(num_heads=2, num_kv_heads=1, head_dim=20, interleaved=False)
    results["rope"] = ops.rope(noise(3, 80), noise(3, 20), options)
    cache_shape = CacheShape(block_size=12, num_kv_heads=1, head_dim=20)
    cache = ops.allocate_cache(cache_shape, 25)
    latent_shape = dataclasses.replace(cache_shape, latent_dim=37)
    latent_cache = ops.allocate_cache(latent_shape, 25)
    for first, end in ((0, 280), (280, 281)):
        positions = np.arange(first, end, dtype=np.int32)
        layout = BatchLayout(
            positions=positions,
            slot_mapping=positions,
            query_starts=np.array([0, end - first], np.int32),
            seq_lens=np.array([end], np.int32),
            block_tables=np.arange(25, dtype=np.int32)[None],
        )
        plain = AttentionOptions(num_heads=2, num_kv_heads=1, head_dim=20, scale=0.2)
        varied = dataclasses.replace(plain, soft_cap=1.5, sinks=noise(2))
        for name, kind in (("attention", plain), ("capped attention with sinks", varied)):
            results[f"{name} from position {first}"] = ops.attention(
                noise(end - first, 80), cache, ops.plan_attention(layout, cache_shape), kind
            )
        results[f"latent attention from position {first}"] = ops.attention(
            noise(end - first, 3 * 57),
            latent_cache,
            ops.plan_attention(layout, latent_shape),
            dataclasses.replace(varied, latent_dim=37),
        )
    results |= _exercise_narrow_caches(ops, noise)
    results |= _exercise_sampling(ops, noise(2, 700), random)
    results["multiply"] = ops.multiply(noise(3, 37), noise(3, 37))
    for function in native.Function:
        results[function.name] = ops.activate(noise(3, 37), Activation(function=function.name))
    norm = NormOptions(group_size=37, eps=1e-5, offset=1.0)
    results["grouped_rms_norm"] = ops.grouped_rms_norm(noise(3, 74), noise(37), norm)
    results |= _exercise_states(ops, noise)
    return dict(zip(results, ops.download(list(results.values()))(), strict=True))


def _exercise_narrow_caches(ops: CpuOps, noise: Callable[..., Tensor]) -> dict[str, Tensor]:
    results, positions = {}, np.arange(19, dtype=np.int32)
    layout = BatchLayout(
        positions=positions,
        slot_mapping=positions,
        query_starts=np.array([0, 19], np.int32),
        seq_lens=np.array([19], np.int32),
        block_tables=positions[None, :2],
    )
    for dtype, latent_dim in itertools.product(get_args(KvCacheDtype), (None, 37)):
        sizes: dict[str, Any] = {"latent_dim": latent_dim, "kv_cache_dtype": dtype}
        shape = CacheShape(block_size=12, num_kv_heads=1, head_dim=20, **sizes)
        options = AttentionOptions(num_heads=4, num_kv_heads=1, head_dim=20, scale=0.2, **sizes)
        qkv, plan = noise(19, sum(options.qkv_widths)), ops.plan_attention(layout, shape)
        name = f"{'latent ' * bool(latent_dim)}attention over {dtype}"
        results[name] = ops.attention(qkv, ops.allocate_cache(shape, 2), plan, options)
    return results


def _exercise_weights(ops: CpuOps, random: np.random.Generator) -> dict[str, Tensor]:
    results = {}
    for dtype in ("bfloat16", "float16", "float32"):
        values = random.standard_normal((170, 37), np.float32).astype(dtype)
        source = WeightSource(
            name=dtype,
            role="tied_embedding",
            shape=values.shape,
            format=dtype,
            chunks=[values].__iter__,
            bias=random.standard_normal(170, np.float32),
        )
        weight = ops.load_weight(source)
        for rows in (1, 2, 23):
            x = ops.embed(ops.upload([random.integers(170, size=rows, dtype=np.int32)])[0], weight)
            results[f"{dtype} linear of {rows} rows"] = ops.linear(x, weight)
    return results


def _exercise_quantized(ops: CpuOps, random: np.random.Generator) -> dict[str, Tensor]:
    results, values = {}, random.standard_normal((170, 70), np.float32)
    [ids] = ops.upload([np.arange(0, 170, 13, dtype=np.int32)])
    for codes, int8_activations in (
        *itertools.product(("int4", "int8", "mxfp4"), (False, True)),
        ("fp8", False),
    ):
        kind: Any = codes
        format = QuantizedFormat(
            codes=kind,
            group_size=32,
            scale_format=MXFP4.scale_format if codes == "mxfp4" else "bfloat16",
            short_scales=codes == "int4",
            int8_activations=int8_activations,
        )
        # Float codes borrow the codes of int4, which are all valid.
        integers: Any = "int8" if codes == "int8" else "int4"
        rows = ops.round_weights(
            values, dataclasses.replace(format, codes=integers, scale_format="bfloat16")
        )
        if codes == "mxfp4":
            rows = rows._replace(scales=abs(rows.scales).astype(format.scale_format))
        source = QuantizedSource(
            name=codes,
            role="tied_embedding",
            shape=values.shape,
            format=format,
            num_groups=3,
            chunks=[rows].__iter__,
        )
        weight, name = (
            ops.load_quantized(source),
            f"{codes}{' with int8 activations' * int8_activations}",
        )
        results[f"{name} embed"] = ops.embed(ids, weight)
        for count in (1, 2, 4, 23):
            [x] = ops.upload([random.standard_normal((count, 70), np.float32)])
            results[f"{name} linear of {count} rows"] = ops.linear(x, weight)
    return results


def _exercise_gguf(ops: CpuOps, random: np.random.Generator) -> dict[str, Tensor]:
    results, [ids] = {}, ops.upload([np.arange(0, 70, 13, dtype=np.int32)])
    inputs = ops.upload([random.standard_normal((rows, 256), np.float32) for rows in (1, 2, 11)])
    for (codes, kind), rounds in itertools.product(GGUF_TYPES.items(), (False, True)):
        stored = random.integers(256, size=(70, 256 // kind.size * kind.num_bytes), dtype=np.uint8)
        kind.scales(stored)[:] = 1 / (kind.size << kind.bits)
        source = QuantizedSource(
            name=codes,
            role="tied_embedding",
            shape=(70, 256),
            format=dataclasses.replace(QuantizedFormat.of_gguf(codes), int8_activations=rounds),
            num_groups=256 // kind.size,
            chunks=[QuantizedRows.of_gguf(stored, codes)].__iter__,
        )
        weight, name = ops.load_quantized(source), f"{codes}{' with int8 activations' * rounds}"
        results[f"{name} embed"] = ops.embed(ids, weight)
        for number, x in enumerate(inputs):
            results[f"{name} linear {number}"] = ops.linear(x, weight)
    return results


def _exercise_states(ops: CpuOps, noise: Callable[..., Tensor]) -> dict[str, Tensor]:
    sizes = {"num_key_heads": 1, "num_value_heads": 2, "key_dim": 20, "value_dim": 70}
    rule, results = DeltaRuleOptions(**sizes, a_log=noise(2), dt_bias=noise(2)), {}
    inputs, matrices = ops.allocate_states((3, 37), 1), ops.allocate_states(rule.state_shape, 1)
    for read in (-1, 0):
        slots = StateSlots(read=np.array([read], np.int32), write=np.array([-1, 0], np.int32))
        plan = ops.plan_states(np.array([0, 2], np.int32), slots)
        results[f"causal_conv from slot {read}"] = ops.causal_conv(
            noise(2, 37), noise(4 * 37), inputs, plan
        )
        results[f"gated_delta_rule from slot {read}"] = ops.gated_delta_rule(
            noise(2, 180), noise(2, 4), matrices, plan, rule
        )
    return results


def _exercise_experts(ops: CpuOps, random: np.random.Generator) -> dict[str, Tensor]:
    def one_expert(*shape: int) -> Any:
        values = random.standard_normal(shape, np.float32) / 4
        return ops.load_experts(
            WeightSource(
                name="",
                role="experts",
                shape=(1, *shape),
                format="float32",
                chunks=[values].__iter__,
            )
        )

    x = random.standard_normal((3, 20), np.float32)
    inputs = ops.upload([x, np.zeros((3, 1), np.int32), np.ones((3, 1), np.float32)])
    (rows, ids, weights), gate_up, down = inputs, one_expert(74, 20), one_expert(20, 37)
    kinds = {
        "GELU experts": ExpertOptions(gate_activation="gelu_tanh"),
        "clamped experts": ExpertOptions(clamped_swiglu=ClampedSwiglu(limit=1, alpha=1.7)),
    }
    return {
        name: ops.apply_experts(rows, ids, weights, gate_up, down, options)
        for name, options in kinds.items()
    }


def _exercise_sampling(
    ops: CpuOps, logits: Tensor, random: np.random.Generator
) -> dict[str, Tensor]:
    def pair(first: float, second: float, dtype: Any = np.float32) -> NDArray[Any]:
        return np.array([first, second], dtype)

    masks = TokenMasks(
        rows=np.array([1], np.int32), words=random.integers(-(2**31), 2**31, (1, 22), np.int32)
    )
    settings = DrawSettings(
        vocab_limit=690,
        temperatures=pair(0, 0.7),
        min_p=pair(0, 1e-3),
        top_k=pair(0, 300, np.int32),
        top_p=pair(1, 0.8),
        uniforms=pair(0, 0.6),
    )
    ids, processed = ops.draw(ops.edit_logits(logits, LogitEdits(masks=masks)), settings, True)
    query = LogprobQuery(
        temperatures=pair(1, 0.5),
        normalize=pair(1, 1, bool),
        top_k=pair(3, 3, np.int32),
        entropy=True,
    )
    return {"draw": ids, "filter": processed, **ops.logprobs(logits, ids, query)._asdict()}
