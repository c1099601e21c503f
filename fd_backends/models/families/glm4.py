"""The later dense GLM-4 models."""

from fd_backends.models.families.glm import Glm


class Glm4(Glm):
    """GLM with a further norm on the outputs of attention and of the MLP."""

    config_class = "Glm4Config"
    output_norms = ("post_self_attn_layernorm", "post_mlp_layernorm")
