"""SmolLM3 as a plugin: Llama, except that some layers have no position embedding."""

from typing import Any

from fd_backends.contract import hookimpl
from fd_backends.models import Attention, DecoderLayer, GatedMLP, ModelFamily, Rotary


class SmolLM3(ModelFamily):
    """The family of HuggingFaceTB/SmolLM3-3B."""

    config_class = "SmolLM3Config"
    unused_options = ("max_window_layers",)  # Its `layer_types` say which layers have a window.

    def layer(self, config: Any, index: int) -> DecoderLayer:
        rotary = Rotary.from_config(config)
        has_rope = config.no_rope_layers[index]  # Despite the name, 1 means that it has.
        attention = Attention.from_config(
            config,
            rotary=rotary if has_rope else rotary.switched_off(),
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            sliding_window=Attention.window_by_layer_type(config, index),
        )
        mlp = GatedMLP.from_config(config, mlp_bias=config.mlp_bias)
        return DecoderLayer.from_config(config, attention, mlp)


@hookimpl
def fd_backends_get_models() -> dict[str, ModelFamily]:
    """The family, under the name that `architectures` has in its `config.json`."""
    return {"SmolLM3ForCausalLM": SmolLM3()}
