"""`Attention`: causal self-attention with grouped key heads, over the paged cache."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Final

from fd_backends.contract import (
    Activation,
    AttentionOptions,
    HeadNorm,
    LayerCache,
    ModelError,
    RopeOptions,
    Tensor,
)
from fd_backends.models.layers.base import (
    AttentionForward,
    CacheSpec,
    Device,
    Layer,
    Step,
    weights_of,
)
from fd_backends.models.layers.linear import Linear
from fd_backends.models.layers.norm import RMSNorm
from fd_backends.models.layers.rotary import Rotary
from fd_backends.models.weights import Location, Section, TensorSpec, WeightSpec

_SIGMOID: Final = Activation(function="sigmoid")


def _unchanged(x: Tensor) -> Tensor:
    return x


@dataclass(frozen=True, kw_only=True, slots=True)
class Attention(Layer):
    """Self-attention with its projections. Each rank holds its share of the heads.

    With more ranks than key heads, several ranks hold the same key head.
    """

    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rotary: Rotary
    interleaved_rope: bool = False
    """Whether an angle turns neighbouring values, and not one value from each half."""
    qkv_bias: bool = False
    output_bias: bool = False
    fused_qkv: bool = False
    """Whether the checkpoint has one `qkv_proj`, in place of `q_proj`, `k_proj` and `v_proj`."""
    head_norm_eps: float | None = None
    """If it is given, each query and key head gets an RMS norm: `q_norm` and `k_norm`."""
    query_norm: Layer | None = None
    """For any other norm before the rotation: a layer from a rank's queries [T, W] to new ones."""
    key_norm: Layer | None = None
    value_norm: Layer | None = None
    sliding_window: int | None = None
    scale: float | None = None
    """What multiplies each score. By default it is `head_dim ** -0.5`."""
    soft_cap: float | None = None
    """With a cap c, each scaled score s becomes `c * tanh(s / c)`."""
    sinks: bool = False
    """Whether the tensor `sinks` holds one more logit for each head's softmax."""
    output_gate: bool = False
    """Whether `q_proj` gives a gate after each query head, whose sigmoid multiplies its result."""
    values_from_keys: bool = False
    """Whether it has no `v_proj`, and its values are what `k_proj` gives before `key_norm`."""
    shared_as: str | None = None
    """A name under which several layers have one cache, which the first of them fills."""
    reuses_kv: bool = False
    """Whether it is a later one of those, and so has only queries of its own.

    It hands the first one's keys and values to `Ops.attention` again, which writes the same bits to
    the same slots. That costs little, and every backend's own kernel can run such a layer.
    """
    module: str = "self_attn"

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise ModelError(
                f"num_attention_heads={self.num_heads} is no multiple of "
                f"num_key_value_heads={self.num_kv_heads}"
            )
        if 2 * len(self.rotary.frequencies) > self.head_dim:
            raise ModelError(f"head_dim={self.head_dim} is too small or odd for its rotary pairs")
        if self.reuses_kv and (not self.shared_as or self.head_norm_eps is not None):
            raise ModelError("reuses_kv needs shared_as, and query_norm in place of head_norm_eps")
        if self.fused_qkv and (self.reuses_kv or self.values_from_keys):
            raise ModelError("fused_qkv goes with neither reuses_kv nor values_from_keys")
        if (window := self.sliding_window) is not None and window < 1:
            raise ModelError(
                f"config.json sets sliding_window={window}, which must be positive or null"
            )
        if (cap := self.soft_cap) is not None and not 0 < cap < math.inf:
            raise ModelError(
                f"attention's soft cap is {cap}, and must be a positive number or null"
            )

    @classmethod
    def from_config(cls, config: Any, **options: Any) -> Attention:
        """The attention of a transformers config. `options` are fields that differ by family."""
        usual = {
            "hidden_size": config.hidden_size,
            "num_heads": config.num_attention_heads,
            "num_kv_heads": config.num_key_value_heads,
            "head_dim": config.head_dim,
            "rotary": options.get("rotary") or Rotary.from_config(config),
        }
        return cls(**usual | options)

    @staticmethod
    def window_by_layer_type(config: Any, index: int) -> int | None:
        """A layer's sliding window, for a config whose `layer_types` say which layers have one."""
        if (kind := config.layer_types[index]) == "full_attention":
            return None
        if kind != "sliding_attention" or config.sliding_window is None:
            raise ModelError(
                f"layer_types holds {kind!r}; it may hold full_attention and, "
                "with use_sliding_window, sliding_attention"
            )
        return int(config.sliding_window)

    def cache_spec(self, ranks: int) -> CacheSpec:
        return CacheSpec(
            num_kv_heads=self._heads()[1].count_per_rank(ranks),
            head_dim=self.head_dim,
            sliding_window=self.sliding_window,
            shared_as=self.shared_as,
            uneven_keys=bool(self.qkv_bias or self.key_norm or self.head_norm_eps is not None),
        )

    def rotations(self) -> Iterable[Rotary]:
        return [self.rotary]

    def needed_ops(self) -> Iterable[str]:
        yield from Layer.needed_ops(self)
        if self._splits_qkv:
            yield from ("split_columns", "concat_columns")
        if self.output_gate:
            yield from ("activate", "multiply")
        if self.soft_cap is not None:
            yield "soft_cap"
        if self.sinks:
            yield from ("sinks", "load_parameter")

    @property
    def _splits_qkv(self) -> bool:
        """Whether the projection's result is not yet a `qkv` row."""
        norms = self.query_norm, self.key_norm, self.value_norm
        return any((*norms, self.output_gate, self.values_from_keys, self.shared_as))

    @property
    def _own_kv(self) -> str:
        """Which of `k_proj` and `v_proj` it has."""
        return "" if self.reuses_kv else "k" if self.values_from_keys else "kv"

    def _heads(self) -> tuple[Section, Section]:
        return (
            Section(self.num_heads, "num_attention_heads", self.head_dim),
            Section(self.num_kv_heads, "num_key_value_heads", self.head_dim, may_repeat=True),
        )

    def _projections(self) -> tuple[Linear, Linear]:
        (queries, keys), at, hidden = self._heads(), self.module, self.hidden_size
        modules = (
            {f"{at}.qkv_proj": [queries, keys, keys]}
            if self.fused_qkv
            else {f"{at}.q_proj": [queries]} | {f"{at}.{one}_proj": [keys] for one in self._own_kv}
        )
        gated = {f"{at}.q_proj": [queries, queries]} if self.output_gate else {}
        return (
            Linear.column_parallel(
                "qkv", hidden, modules | gated, bias=self.qkv_bias, interleaved=gated
            ),
            Linear.row_parallel("output", f"{at}.o_proj", queries, hidden, bias=self.output_bias),
        )

    def weights(self) -> Iterable[WeightSpec]:
        yield from weights_of(*self._projections(), self.query_norm, self.key_norm, self.value_norm)
        if (eps := self.head_norm_eps) is not None:
            yield from RMSNorm("query_norm", f"{self.module}.q_norm", self.head_dim, eps).weights()
            yield from RMSNorm("key_norm", f"{self.module}.k_norm", self.head_dim, eps).weights()
        if self.sinks:
            name, shape = f"{self.module}.sinks", (self.num_heads,)
            heads = Section(self.num_heads, "num_attention_heads")
            tensor = TensorSpec(name, shape, 0, (heads,), stored_at=(Location(name, shape),))
            yield WeightSpec("sinks", "parameter", (tensor,))

    def _bind_qkv(self, device: Device) -> Callable[[Tensor, Step], tuple[Tensor, Tensor | None]]:
        """The projection to queries, keys and values, each through any norm, and to any gate."""
        project = self._projections()[0].bind(device)
        if not self._splits_qkv:
            return lambda x, step: (project(x), None)
        query_norm, key_norm, value_norm = (
            layer.bind(device) if layer else _unchanged
            for layer in (self.query_norm, self.key_norm, self.value_norm)
        )
        queries, keys = (one.count_per_rank(device.rank.size) * one.unit for one in self._heads())
        widths = [queries] * (2 if self.output_gate else 1) + [keys] * len(self._own_kv)
        ops, name = device.ops, self.shared_as

        def forward(x: Tensor, step: Step) -> tuple[Tensor, Tensor | None]:
            x = project(x)
            query, *rest = ops.split_columns(x, widths) if len(widths) > 1 else [x]
            gate = rest.pop(0) if self.output_gate else None
            kv = (key_norm(rest[0]), value_norm(rest[-1])) if rest else step.kept[str(name)]
            if name:
                step.kept[name] = kv
            return ops.concat_columns([query_norm(query), *kv]), gate

        return forward

    def bind(self, device: Device) -> AttentionForward:
        qkv, output = self._bind_qkv(device), self._projections()[1].bind(device)
        heads, kv_heads = (one.count_per_rank(device.rank.size) for one in self._heads())
        sizes = {"num_heads": heads, "num_kv_heads": kv_heads, "head_dim": self.head_dim}
        norm = None
        if (eps := self.head_norm_eps) is not None:
            norm = HeadNorm(
                query=device.weight("query_norm"), key=device.weight("key_norm"), eps=eps
            )
        rope = RopeOptions(**sizes, interleaved=self.interleaved_rope, norm=norm)
        scale = self.head_dim**-0.5 if self.scale is None else self.scale
        options = AttentionOptions(
            **sizes,
            scale=scale,
            sliding_window=self.sliding_window,
            soft_cap=self.soft_cap,
            sinks=device.weight("sinks") if self.sinks else None,
            kv_cache_dtype=device.kv_cache_dtype,
        )
        device.require_options(rope, options)
        ops, rotation = device.ops, device.angles_index(self.rotary)

        def forward(x: Tensor, cache: LayerCache, step: Step) -> Tensor:
            (x, gate), angles = qkv(x, step), step.angles[rotation]
            x = ops.rope_attention(x, angles, rope, cache, step.plan, options)
            return output(x if gate is None else ops.multiply(x, ops.activate(gate, _SIGMOID)))

        return forward
