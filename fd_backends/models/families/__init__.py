"""The project's own model families, one to a file. This is a plugin like any other."""

from __future__ import annotations

from collections.abc import Mapping

from fd_backends.contract import hookimpl
from fd_backends.models import ModelFamily
from fd_backends.models.families.ernie4_5 import Ernie45
from fd_backends.models.families.glm import Glm
from fd_backends.models.families.glm4 import Glm4
from fd_backends.models.families.llama import Llama
from fd_backends.models.families.mistral import Mistral
from fd_backends.models.families.qwen2 import Qwen2
from fd_backends.models.families.qwen3 import Qwen3


@hookimpl
def fd_backends_get_models() -> Mapping[str, ModelFamily]:
    """Each family, by the name that `architectures` has in `config.json`."""
    return {
        "LlamaForCausalLM": Llama(),
        "MistralForCausalLM": Mistral(),
        "Qwen2ForCausalLM": Qwen2(),
        "Qwen3ForCausalLM": Qwen3(),
        "Ernie4_5ForCausalLM": Ernie45(),
        "Ernie4_5_ForCausalLM": Ernie45(),  # The name in the first ERNIE 4.5 checkpoints.
        "GlmForCausalLM": Glm(),
        "Glm4ForCausalLM": Glm4(),
    }
