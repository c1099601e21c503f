"""The settings that layers pass to the ops, one frozen dataclass for each kind of op."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Final, Literal, TypeAlias

from fd_backends.contract.opt_in import OPT_IN
from fd_backends.contract.runner import KvCacheDtype

Weight: TypeAlias = Any
"""What `load_weight`, or another op whose name begins with `load_`, returned."""


@dataclass(frozen=True, kw_only=True, slots=True)
class CacheShape:
    """The sizes of one layer's cache of keys and values."""

    block_size: int
    num_kv_heads: int
    head_dim: int
    latent_dim: int | None = field(default=None, metadata=OPT_IN)
    """The width of a value head in latent attention: see `AttentionOptions.latent_dim`."""
    kv_cache_dtype: KvCacheDtype | None = field(default=None, metadata=OPT_IN)
    """The type in which it keeps them: see `AttentionOptions.kv_cache_dtype`."""

    @property
    def slot_values(self) -> int:
        """How many values the keys and values of one token have together."""
        return self.num_kv_heads * (self.head_dim + (self.latent_dim or self.head_dim))


@dataclass(frozen=True, kw_only=True, slots=True)
class AttentionOptions:
    """The settings of one layer's attention.

    A `qkv` row holds the query heads, then the key heads, then the value heads.
    """

    num_heads: int
    num_kv_heads: int
    """Query head h reads key and value head `h // (num_heads // num_kv_heads)`."""
    head_dim: int
    scale: float
    """Multiplies each query-key product."""
    sliding_window: int | None = None
    """Position p sees the positions from `p - sliding_window + 1` to p. None sees 0 to p."""
    soft_cap: float | None = field(default=None, metadata=OPT_IN)
    """With a cap c, each scaled product s becomes `c * tanh(s / c)`. Opt-in: see `honours`."""
    sinks: Weight | None = field(default=None, metadata=OPT_IN)
    """One logit for each query head, as a vector from `load_parameter`. It joins the head's softmax
    as it is, neither scaled nor capped, and has no value. Opt-in: see `honours`."""
    latent_dim: int | None = field(default=None, metadata=OPT_IN)
    """Makes it latent attention (MLA, absorbed), in which a value also serves as a part of its key.

    Value heads and the result's heads are this wide, and a `qkv` row ends with a latent query of
    this width for each query head. The product to be scaled is `query . key + latent query .
    value`. The cache's `CacheShape` has the same `latent_dim`. Opt-in: see `honours`."""
    kv_cache_dtype: KvCacheDtype | None = field(default=None, metadata=OPT_IN)
    """Keys and values are rounded to this type, to nearest with ties to even, before any row reads
    them: those of the same step too. Queries are not. The cache's `CacheShape` has the same type.

    In int8, each head's key and each head's value has a float32 scale, `max(peak, 1e-30) / 127`,
    where the peak is its largest magnitude. A number x becomes `round(x / scale) * scale`.

    What is out of range becomes NaN, and in int8 its whole key or value does. An infinite key could
    drop out of a softmax unnoticed. Opt-in: see `honours`."""

    @property
    def value_dim(self) -> int:
        """The width of a value head, and of a head of the result."""
        return self.latent_dim or self.head_dim

    @property
    def qkv_widths(self) -> list[int]:
        """The widths of a `qkv` row's queries, keys, values and, if it has them, latent queries."""
        heads, kv_heads = self.num_heads, self.num_kv_heads
        widths = [heads * self.head_dim, kv_heads * self.head_dim, kv_heads * self.value_dim]
        return [*widths, heads * self.latent_dim] if self.latent_dim else widths


@dataclass(frozen=True, kw_only=True, slots=True)
class HeadNorm:
    """The weights of the RMS norms over each query head and each key head."""

    query: Weight
    key: Weight
    eps: float


@dataclass(frozen=True, kw_only=True, slots=True)
class RopeOptions:
    """The settings of one layer's rotary position embedding (RoPE).

    With F angles, the first 2F values of a head are rotated, and the rest stay as they are.
    """

    num_heads: int
    num_kv_heads: int
    head_dim: int
    interleaved: bool
    """Angle i turns the pair (2i, 2i + 1) if True, and (i, i + F) if False."""
    norm: HeadNorm | None = None
    """Applied before the rotation."""


@dataclass(frozen=True, kw_only=True, slots=True)
class RouterOptions:
    """How a router chooses each row's experts and weighs them, in the order of these fields."""

    scoring: Literal["softmax", "sigmoid"] = "softmax"
    """Turns the router's logits into scores. Experts are ranked by score plus correction bias."""
    num_groups: int = 1
    """The experts form this many equal groups of consecutive ids."""
    top_groups: int = 1
    """Only the experts of this many groups can be chosen. A group is ranked by the sum of its two
    best experts' biased scores."""
    top_k: int
    """How many experts are chosen. Each one's weight is its score, without the bias."""
    renormalize: bool = False
    """Whether the weights are divided by their sum, or by `least_sum` if that is larger."""
    least_sum: float = 1e-20
    scale: float = 1.0
    """Multiplies the weights."""
    bias_on_logits: bool = field(default=False, metadata=OPT_IN)
    """The router's bias is added to its logits, and is no correction bias. With `renormalize`, the
    weights are then the softmax of the best K logits, as in gpt-oss. Opt-in: see `honours`."""
    groups_by_best: bool = field(default=False, metadata=OPT_IN)
    """A group is ranked by its one best expert, as in DeepSeek-V2. Opt-in: see `honours`."""
    expert_scales: Weight | None = field(default=None, metadata=OPT_IN)
    """A vector [E] from `load_parameter`. Last of all, each weight is multiplied by its expert's
    value, as in Gemma 4. Opt-in: see `honours`."""


@dataclass(frozen=True, kw_only=True, slots=True)
class ClampedSwiglu:
    """gpt-oss's gated activation: `(up + 1) * gate * sigmoid(alpha * gate)`.

    First the gate is cut to at most `limit`, and `up` to between `-limit` and `limit`. NaN stays.
    """

    limit: float
    alpha: float


@dataclass(frozen=True, kw_only=True, slots=True)
class ExpertOptions:
    """How a layer's experts differ from plain SwiGLU. All are opt-in: see `honours`.

    A call in which none is set leaves this argument out, so an op need not take it.
    """

    gate_activation: Literal["silu", "gelu_tanh"] = field(default="silu", metadata=OPT_IN)
    """The function of the gate, as in `Activation`. Its result multiplies `up`."""
    clamped_swiglu: ClampedSwiglu | None = field(default=None, metadata=OPT_IN)
    """If it is given, it takes the place of that product."""
    expert_bias: bool = field(default=False, metadata=OPT_IN)
    """Either projection's source may have had a bias [E, out], which is added to its product. Under
    tensor parallelism, only one rank's `down` has it."""

    def __post_init__(self) -> None:
        if self.clamped_swiglu and self.gate_activation != "silu":
            raise ValueError(f"clamped_swiglu cannot go with {self.gate_activation=}")


PLAIN_EXPERTS: Final = ExpertOptions()


@dataclass(frozen=True, kw_only=True, slots=True)
class Activation:
    """A function of each value by itself: `output_scale * function(input_scale * x)`."""

    function: Literal["silu", "gelu_tanh", "relu", "sigmoid", "tanh"]
    """The second is GELU's tanh approximation, which transformers calls `gelu_pytorch_tanh`."""
    input_scale: float = 1.0
    output_scale: float = 1.0


@dataclass(frozen=True, kw_only=True, slots=True)
class NormOptions:
    """The settings of an RMS norm over groups of columns."""

    group_size: int
    """How many consecutive columns are normalized together, such as a head's or a whole row's."""
    eps: float
    offset: float = 0.0
    """Added to the weight, in float32. Gemma multiplies by `1 + weight`."""
