"""Gemma 4's text model, with and without experts."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Final

from fd_backends.contract import Activation, ExpertOptions, ModelError, RouterOptions, Tensor
from fd_backends.models import (
    Attention,
    Decoder,
    DecoderLayer,
    Device,
    GatedMLP,
    GroupedRMSNorm,
    Layer,
    Location,
    MixtureOfExperts,
    MLPBesideExperts,
    ModelFamily,
    PerLayerEmbedding,
    PerLayerInput,
    RMSNorm,
    Rotary,
    Router,
    Step,
    TensorSpec,
    WeightSpec,
)
from fd_backends.models.families.gemma3 import require_gelu

_GELU: Final = Activation(function="gelu_tanh")


@dataclass(frozen=True, slots=True)
class Gemma4Layer(Layer):
    """A usual layer, then any per-layer input, and last a factor on the whole residual stream."""

    usual: DecoderLayer
    own_input: PerLayerInput | None

    def weights(self) -> Iterable[WeightSpec]:
        yield from Layer.weights(self)
        scalar = TensorSpec("layer_scalar", (1,), stored_at=(Location("layer_scalar", (1,)),))
        yield WeightSpec("scalar", "constant", (scalar,))

    def needed_ops(self) -> Iterable[str]:
        return *Layer.needed_ops(self), "add_weighted", "scale_activations"

    def bind(self, device: Device) -> Callable[..., tuple[Tensor, None]]:
        usual, own_input = self.usual.bind(device), self.own_input and self.own_input.bind(device)
        [scalar] = device.weight("scalar").tolist()

        def forward(x: Tensor, residual: Tensor, cache: Any, step: Step) -> tuple[Tensor, None]:
            x = device.add(*usual(x, residual, cache, step))
            x = device.add(own_input(x, step), x) if own_input else x
            return device.ops.scale_activations(x, scalar), None

        return forward


class Gemma4(ModelFamily):
    """Gemma 3 with plain norms, wider heads in its full layers, and more that the config names."""

    config_class = "Gemma4TextConfig"
    towers: tuple[str, ...] = ("vision_tower", "audio_tower", "embed_vision", "embed_audio")
    # The config class folds the first two into the third.
    unused_options: tuple[str, ...] = (
        "global_head_dim",
        "num_global_key_value_heads",
        "per_layer_config",
    )

    def layer(self, config: Any, index: int) -> Layer:
        config, eps = _config_of_layer(config, index), config.rms_norm_eps
        is_wide = config.use_double_wide_mlp and index in _reusing_layers(config)
        size = config.intermediate_size * (2 if is_wide else 1)
        mlp = GatedMLP.from_config(config, activation=_GELU, intermediate_size=size)

        def norm(name: str, module: str) -> RMSNorm:
            return RMSNorm(name, module, config.hidden_size, eps)

        usual = DecoderLayer(
            attention_norm=norm("attention_norm", "input_layernorm"),
            attention=_attention(config, index),
            attention_output_norm=norm("attention_output_norm", "post_attention_layernorm"),
            mlp_norm=norm("mlp_norm", "pre_feedforward_layernorm"),
            mlp=MLPBesideExperts(mlp, _experts(config), eps) if config.enable_moe_block else mlp,
            mlp_reads_residual=config.enable_moe_block,
            mlp_output_norm=norm("mlp_output_norm", "post_feedforward_layernorm"),
        )
        if not (width := config.hidden_size_per_layer_input):
            return Gemma4Layer(usual, None)
        return Gemma4Layer(usual, PerLayerInput(index, config.hidden_size, width, eps, _GELU))

    def decoder(self, config: Any) -> Decoder:
        require_gelu(config)
        if config.use_bidirectional_attention == "all":  # "vision" concerns only an image's tokens.
            raise ModelError("use_bidirectional_attention='all' is not supported")
        count, width = config.num_hidden_layers, config.hidden_size_per_layer_input
        decoder = Decoder.from_config(
            config,
            (self.layer(config, index) for index in range(count)),
            embedding_multiplier=config.hidden_size**0.5,
            rounds_multiplier=True,
            final_logit_softcapping=config.final_logit_softcapping,
        )
        if not width:
            return decoder
        if (rows := config.vocab_size_per_layer_input) < config.vocab_size:
            raise ModelError(f"vocab_size_per_layer_input={rows} is less than vocab_size")
        inputs = PerLayerEmbedding(rows, config.hidden_size, count, width, config.rms_norm_eps)
        return dataclasses.replace(decoder, layer_inputs=inputs)

    def skipped_prefixes(self, config: Any) -> tuple[str, ...]:
        """Checkpoints may hold weights for the keys and values that a layer takes from another."""
        layers = _reusing_layers(config)
        return tuple(f"model.layers.{n}.self_attn.{kv}_" for n in layers for kv in "kv")


class Gemma4Unified(Gemma4):
    """The 12B, whose config has no keys for experts or per-layer embeddings."""

    config_class = "Gemma4UnifiedTextConfig"
    towers = ("vision_embedder", "embed_vision", "embed_audio")
    unused_options = (*Gemma4.unused_options, "vocab_size_per_layer_input")
    option_defaults = MappingProxyType(
        {"enable_moe_block": False, "hidden_size_per_layer_input": 0}
    )


def _config_of_layer(config: Any, index: int) -> Any:
    """The config with one layer's own heads. Older transformers has no `per_layer_config`."""
    if hasattr(config, "per_layer_config"):
        if other := (config.per_layer_attributes or set()) - {"head_dim", "num_key_value_heads"}:
            raise ModelError(f"per_layer_config may vary only the heads, not {', '.join(other)}")
        return config.per_layer_config[index]
    config = copy.copy(config)
    if config.layer_types[index] == "full_attention":
        config.head_dim = config.global_head_dim or config.head_dim
        if config.attention_k_eq_v and config.num_global_key_value_heads:
            config.num_key_value_heads = config.num_global_key_value_heads
    return config


def _reusing_layers(config: Any) -> range:
    count, kinds = config.num_hidden_layers, config.layer_types
    first = count - (shared := config.num_kv_shared_layers)
    if not 0 < first <= count or {*kinds[:first]} != {*kinds}:
        raise ModelError(f"num_kv_shared_layers={shared} must leave a layer of each type its cache")
    return range(first, count)


def _attention(config: Any, index: int) -> Attention:
    dim, eps, kinds = config.head_dim, config.rms_norm_eps, config.layer_types
    kind, first = kinds[index], _reusing_layers(config).start
    reuses = index >= first
    is_source = kind in kinds[first:] and kind not in kinds[index + 1 : first]
    return Attention.from_config(
        config,
        sliding_window=Attention.window_by_layer_type(config, index),
        rotary=Rotary.from_config(config, layer_type=kind),
        qkv_bias=bool(config.attention_bias),
        output_bias=bool(config.attention_bias),
        query_norm=GroupedRMSNorm("query_norm", "self_attn.q_norm", dim, eps),
        key_norm=None if reuses else GroupedRMSNorm("key_norm", "self_attn.k_norm", dim, eps),
        value_norm=None if reuses else GroupedRMSNorm("value_norm", None, dim, eps),
        values_from_keys=config.attention_k_eq_v and kind == "full_attention",
        shared_as=kind if reuses or is_source else None,
        reuses_kv=reuses,
        scale=1.0,
    )


def _experts(config: Any) -> MixtureOfExperts:
    router = Router(
        hidden_size=config.hidden_size,
        num_experts=config.num_experts,
        options=RouterOptions(top_k=config.top_k_experts, renormalize=True),
        modules=("router.proj",),
        expert_scales=(Location("router.per_expert_scale", (config.num_experts,)),),
    )
    return MixtureOfExperts.from_config(
        config,
        router,
        module="experts",
        fused_tensors=(("experts.gate_up_proj", "experts.down_proj"),),
        options=ExpertOptions(gate_activation="gelu_tanh"),
    )
