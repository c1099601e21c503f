"""Mistakes in a narrow cache."""

from dataclasses import replace

import numpy as np

from fd_backends.contract import Feature, honours
from fd_backends.ops import NumpyOps
from fd_backends.ops.numpy.attention import attend_densely, split_qkv
from fd_backends.ops.numpy.cache_types import narrowed, widened
from fd_backends.runner import OpsRunner
from tests.conformance.planted.registry import planted

TYPES = ("float16", "bfloat16", "int8")


def each_type(check):
    return [f"{check}[{dtype}]" for dtype in TYPES]


class OwnRounding(NumpyOps):
    """Keeps its rounded keys and values in float32, so that a subclass can round them otherwise."""

    @honours("kv_cache_dtype")
    def allocate_cache(self, shape, num_blocks):
        return super().allocate_cache(replace(shape, kv_cache_dtype=None), num_blocks)

    def rounded(self, slots, options):
        return widened(narrowed(slots, options), options)

    def first_read(self, slots, options):
        """What the step that writes the slots reads of them."""
        return self.rounded(slots, options)

    @honours("kv_cache_dtype")
    def attention(self, qkv, cache, plan, options):
        queries, new = split_qkv(qkv, options)
        slots, written = cache.reshape(-1, *cache.shape[2:]), plan.slot_mapping >= 0
        slots[plan.slot_mapping[written]] = self.first_read(new[written], options)
        out = attend_densely(queries, cache, plan, replace(options, kv_cache_dtype=None))
        slots[plan.slot_mapping[written]] = self.rounded(new[written], options)
        return out.reshape(len(qkv), -1)


@planted("ops.option[kv_cache_dtype]", *each_type("ops.narrow_cache"))
class OwnKeysAreReadUnrounded(OwnRounding):
    def first_read(self, slots, options):
        return slots


@planted("ops.narrow_cache[bfloat16]")
class CacheIsCutToBfloat16(OwnRounding):
    def rounded(self, slots, options):
        return (slots.view(np.uint32) & 0xFFFF0000).view(np.float32)


@planted("ops.narrow_cache[int8]")
class OneScaleForAllHeads(OwnRounding):
    def rounded(self, slots, options):
        scale = np.abs(slots).max(axis=(1, 2), keepdims=True, initial=1e-30) / 127
        return np.rint(slots / scale) * scale


@planted("ops.narrow_cache[int8]")
class ZeroHeadHasScaleZero(OwnRounding):
    def rounded(self, slots, options):
        scale = np.abs(slots).max(axis=2, keepdims=True) / 127
        with np.errstate(invalid="ignore"):
            return np.rint(slots / scale) * scale


@planted("ops.narrow_cache_out_of_range[float16]")
class KeyOverflowsToInfinity(OwnRounding):
    def rounded(self, slots, options):
        with np.errstate(over="ignore"):
            return slots.astype(np.float16).astype(np.float32)


@planted(*each_type("ops.narrow_cache_out_of_range"))
class KeyIsClamped(OwnRounding):
    def rounded(self, slots, options):
        return super().rounded(np.clip(slots, -65504, 65504), options)


@planted("ops.narrow_cache_after_rope[int8]", "runner.narrow_cache[int8]")
class NarrowKeysAreNotRotated(NumpyOps):
    @honours("kv_cache_dtype")
    def rope_attention(self, qkv, angles, rope, cache, plan, options):
        rotated = self.rope(qkv, angles, rope)
        if options.kv_cache_dtype:
            rotated[:, options.qkv_widths[0] :] = qkv[:, options.qkv_widths[0] :]
        return self.attention(rotated, cache, plan, options)


@planted(
    *each_type("ops.narrow_cache_with_options"),
    "engine.updates_and_sleep[int8-cache-gpt-oss]",
    features=[Feature.WEIGHT_UPDATE],
)
class NarrowCacheHasNoWindow(NumpyOps):
    @honours("kv_cache_dtype", "latent_dim", "sinks", "soft_cap")
    def attention(self, qkv, cache, plan, options):
        options = replace(options, sliding_window=None) if options.kv_cache_dtype else options
        return super().attention(qkv, cache, plan, options)


@planted("ops.narrow_cache_view[int8]")
class ViewOfNarrowCacheIsReversed(NumpyOps):
    def view_cache(self, cache, shape, num_blocks):
        view = super().view_cache(cache, shape, num_blocks)
        return view[::-1] if shape.kv_cache_dtype else view


@planted(*each_type("ops.narrow_cache_size"))
class NarrowBlocksAreCountedWide(NumpyOps):
    @honours("kv_cache_dtype")
    def cache_block_bytes(self, shape):
        return super().cache_block_bytes(replace(shape, kv_cache_dtype=None))


@planted(*each_type("runner.narrow_cache_is_in_use"))
class CacheTypeIsIgnored(OpsRunner):
    def load_model(self, spec):
        return super().load_model(replace(spec, kv_cache_dtype=None))
