"""The CPU kernels with more threads than cores. `.ci/check-sanitizers` runs this under TSan too."""

import numpy as np
import pytest

from conformance_tests.kit.models.recipes import ALL_RECIPES
from fd_backends import SamplingParams


@pytest.mark.parametrize(
    ("name", "quantization"),
    [
        ("qwen3", None),
        ("mistral", "wint8"),
        ("llama", "w4a8"),
        ("glm4.5", None),
        ("glm4.5", "w8a8"),
        ("qwen3.5", None),
    ],
)
def test_any_number_of_threads_gives_the_same_bits(make_llm, models, name, quantization):
    """The long prompt's keys are split among threads as it decodes, and then merged."""
    model = models[ALL_RECIPES[name]]
    tokens = np.random.default_rng(0).integers(0, 250, 700).tolist()
    prompts = [tokens, tokens[::9], tokens[:1], tokens[5:40]]
    params = SamplingParams(
        seed=1, max_tokens=6, top_p=0.9, presence_penalty=0.5, logprobs=3, prompt_logprobs=1
    )

    def results(threads):
        llm = make_llm(
            model.folder,
            num_threads=threads,
            quantization=quantization,
            hf_overrides={"max_position_embeddings": 1024},
        )
        return [(one.prompt_logprobs, one.outputs) for one in llm.generate(prompts, params)]

    assert results(1) == results(3) == results(8)
