"""The project's own model families, one to a file. This is a plugin like any other."""

from __future__ import annotations

from collections.abc import Mapping

from fd_backends.contract import hookimpl
from fd_backends.models import ModelFamily
from fd_backends.models.families.deepseek import DeepseekV2, DeepseekV3
from fd_backends.models.families.ernie4_5 import Ernie45
from fd_backends.models.families.ernie4_5_moe import Ernie45Moe
from fd_backends.models.families.gemma3 import Gemma3
from fd_backends.models.families.gemma4 import Gemma4, Gemma4Unified
from fd_backends.models.families.glm import Glm
from fd_backends.models.families.glm4 import Glm4
from fd_backends.models.families.glm4_moe import Glm4Moe
from fd_backends.models.families.gpt_oss import GptOss
from fd_backends.models.families.granite import Granite
from fd_backends.models.families.granite4 import Granite4
from fd_backends.models.families.granite_moe import GraniteMoe
from fd_backends.models.families.llama import Llama
from fd_backends.models.families.mistral import Mistral
from fd_backends.models.families.mixtral import Mixtral
from fd_backends.models.families.olmo import Olmo2, Olmo3
from fd_backends.models.families.phi3 import Phi3
from fd_backends.models.families.qwen2 import Qwen2
from fd_backends.models.families.qwen2_moe import Qwen2Moe
from fd_backends.models.families.qwen3 import Qwen3
from fd_backends.models.families.qwen3_5 import Qwen35, Qwen35Moe
from fd_backends.models.families.qwen3_moe import Qwen3Moe
from fd_backends.models.families.qwen3_next import Qwen3Next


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
        "GraniteForCausalLM": Granite(),
        "GraniteMoeHybridForCausalLM": Granite4(),
        "Phi3ForCausalLM": Phi3(),
        "Olmo2ForCausalLM": Olmo2(),
        "Olmo3ForCausalLM": Olmo3(),
        "Gemma3ForCausalLM": Gemma3(),
        "Gemma3ForConditionalGeneration": Gemma3(),
        "Ernie4_5_MoeForCausalLM": Ernie45Moe(),
        "Glm4MoeForCausalLM": Glm4Moe(),
        "Qwen2MoeForCausalLM": Qwen2Moe(),
        "Qwen3MoeForCausalLM": Qwen3Moe(),
        "Qwen3NextForCausalLM": Qwen3Next(),
        "Qwen3_5ForCausalLM": Qwen35(),
        "Qwen3_5MoeForCausalLM": Qwen35Moe(),
        "Qwen3_5ForConditionalGeneration": Qwen35(),
        "Qwen3_5MoeForConditionalGeneration": Qwen35Moe(),
        "GptOssForCausalLM": GptOss(),
        "DeepseekV2ForCausalLM": DeepseekV2(),
        "DeepseekV3ForCausalLM": DeepseekV3(),
        "KimiK25ForConditionalGeneration": DeepseekV3(),
        "Kimi_K25ForConditionalGeneration": DeepseekV3(),  # As transformers saves it.
        "Gemma4ForCausalLM": Gemma4(),
        "Gemma4ForConditionalGeneration": Gemma4(),
        "Gemma4UnifiedForCausalLM": Gemma4Unified(),
        "Gemma4UnifiedForConditionalGeneration": Gemma4Unified(),
        "MixtralForCausalLM": Mixtral(),
        "GraniteMoeForCausalLM": GraniteMoe(),
    }
