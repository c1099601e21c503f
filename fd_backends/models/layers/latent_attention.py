"""`LatentAttention`: DeepSeek's multi-head latent attention (MLA), with only the latent cached."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Final

from numpy.typing import NDArray

from fd_backends.contract import AttentionOptions, LayerCache, ModelError, RopeOptions, Tensor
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

_INNER_NORM_EPS: Final = 1e-6  # Whatever `rms_norm_eps` is.


@dataclass(frozen=True, kw_only=True, slots=True)
class LatentAttention(Layer):
    """Attention whose heads make their keys and values from one latent for each token.

    It is always absorbed: a head's key matrix is applied to its query, and its value matrix to its
    result. So all heads attend to the cached latent itself, and a row has the same arithmetic in a
    prefill as in decoding. Each rank holds its share of the heads, and the whole cache.

    The fields have the names of DeepSeek's config.
    """

    hidden_size: int
    num_heads: int
    q_lora_rank: int | None
    """The width of a narrow step on the way to the queries, if there is one."""
    kv_lora_rank: int
    """The width of the latent."""
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    """The rotated part of a head, whose key all heads share."""
    v_head_dim: int
    rotary: Rotary
    scale: float
    interleaved_rope: bool = True
    bias: bool = False
    """Whether `q_a_proj`, `kv_a_proj_with_mqa` and `o_proj` have one."""
    module: str = "self_attn"

    def __post_init__(self) -> None:
        widths = "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"
        for option in widths:
            size = getattr(self, option)
            if not (size is None and option == "q_lora_rank") and (size or 0) < 1:
                raise ModelError(f"config.json sets {option}={size}, which must be positive")
        if 2 * len(self.rotary.frequencies) != self.qk_rope_head_dim:
            raise ModelError(
                f"qk_rope_head_dim={self.qk_rope_head_dim} must be even, and equal to any head_dim"
            )

    def cache_spec(self, ranks: int) -> CacheSpec:
        return CacheSpec(
            num_kv_heads=1, head_dim=self.qk_rope_head_dim, latent_dim=self.kv_lora_rank
        )

    def rotations(self) -> Iterable[Rotary]:
        return [self.rotary]

    def needed_ops(self) -> Iterable[str]:
        return "latent_dim", "split_columns", "concat_columns", "load_parameter", "linear_per_head"

    def _heads(self, width: int) -> Section:
        return Section(self.num_heads, "num_attention_heads", width)

    def _narrowing(self, name: str, module: str, outputs: int) -> Linear:
        """A projection of the hidden states that every rank computes whole."""
        tensor = TensorSpec(f"{self.module}.{module}", (outputs, self.hidden_size))
        return Linear(WeightSpec(name, "linear", (tensor,), self.bias, quantizable=True))

    def _query_layers(self) -> tuple[Linear | None, RMSNorm | None, Linear]:
        """The last gives every head's plain part, and then every head's rotated part."""
        at, rank = self.module, self.q_lora_rank
        sections = [self._heads(self.qk_nope_head_dim), self._heads(self.qk_rope_head_dim)]
        modules = {f"{at}.q_b_proj" if rank else f"{at}.q_proj": sections}
        last = Linear.column_parallel(
            "query", rank or self.hidden_size, modules, interleaved=modules
        )
        if not rank:
            return None, None, last
        norm = RMSNorm("query_norm", f"{at}.q_a_layernorm", rank, _INNER_NORM_EPS)
        return self._narrowing("query_latent", "q_a_proj", rank), norm, last

    def _latent_layers(self) -> tuple[Layer, Layer]:
        at, rank = self.module, self.kv_lora_rank
        return (
            self._narrowing("latent", "kv_a_proj_with_mqa", rank + self.qk_rope_head_dim),
            RMSNorm("latent_norm", f"{at}.kv_a_layernorm", rank, _INNER_NORM_EPS),
        )

    def _output(self) -> Linear:
        heads, module = self._heads(self.v_head_dim), f"{self.module}.o_proj"
        return Linear.row_parallel("output", module, heads, self.hidden_size, bias=self.bias)

    def _head_matrices(self) -> Iterable[WeightSpec]:
        """`kv_b_proj` holds each head's key rows and then its value rows."""
        plain, value, rank = self.qk_nope_head_dim, self.v_head_dim, self.kv_lora_rank
        heads, module = self.num_heads, f"{self.module}.kv_b_proj"

        def transposed_keys(stored: NDArray[Any]) -> NDArray[Any]:
            return stored.reshape(heads, -1, rank)[:, :plain].swapaxes(1, 2).reshape(-1, plain)

        def values(stored: NDArray[Any]) -> NDArray[Any]:
            return stored.reshape(heads, -1, rank)[:, plain:].reshape(-1, rank)

        for name, outputs, inputs, transform in (
            ("key_matrices", rank, plain, transposed_keys),
            ("value_matrices", value, rank, values),
        ):
            stored = f"{module}.weight", (heads * (plain + value), rank)
            at = Location(*stored, transform=transform, keeps_type=True, dequantizes=True)
            shape, sections = (heads * outputs, inputs), (self._heads(outputs),)
            tensor = TensorSpec(f"{module}.{name}", shape, 0, sections, stored_at=(at,))
            yield WeightSpec(name, "parameter", (tensor,), head_rows=outputs)

    def weights(self) -> Iterable[WeightSpec]:
        yield from weights_of(*self._query_layers(), *self._latent_layers(), self._output())
        yield from self._head_matrices()

    def _bind_queries(self, device: Device) -> Callable[[Tensor], Tensor]:
        first, norm, last = self._query_layers()
        widen = last.bind(device)
        if not (first and norm):
            return widen
        narrow, normed = first.bind(device), norm.bind(device)
        return lambda x: widen(normed(narrow(x), None)[0])

    def bind(self, device: Device) -> AttentionForward:
        queries, output = self._bind_queries(device), self._output().bind(device)
        latents, latent_norm = (layer.bind(device) for layer in self._latent_layers())
        key_matrices, value_matrices = map(device.weight, ("key_matrices", "value_matrices"))
        heads, dim = self.num_heads // device.rank.size, self.qk_rope_head_dim
        sizes: dict[str, Any] = {"num_heads": heads, "num_kv_heads": 1, "head_dim": dim}
        rope = RopeOptions(**sizes, interleaved=self.interleaved_rope)
        options = AttentionOptions(
            **sizes,
            scale=self.scale,
            latent_dim=self.kv_lora_rank,
            kv_cache_dtype=device.kv_cache_dtype,
        )
        device.require_options(rope, options)
        ops, rotation = device.ops, device.angles_index(self.rotary)
        query_widths = [heads * self.qk_nope_head_dim, heads * dim]

        def forward(x: Tensor, cache: LayerCache, step: Step) -> Tensor:
            plain, query = ops.split_columns(queries(x), query_widths)
            latent, key = ops.split_columns(latents(x), [self.kv_lora_rank, dim])
            latent_query = ops.linear_per_head(plain, key_matrices)
            qkv = ops.concat_columns([query, key, latent_norm(latent, None)[0], latent_query])
            mixed = ops.rope_attention(qkv, step.angles[rotation], rope, cache, step.plan, options)
            return output(ops.linear_per_head(mixed, value_matrices))

        return forward
