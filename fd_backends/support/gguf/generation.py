"""The `generation_config.json` that a GGUF file stands for: its stop tokens and its sampling."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Final

NORMAL_TOKEN: Final = 1  # As a value of `tokenizer.ggml.token_type`.
END_TOKENS: Final = frozenset({
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>",
    "<|return|>", "<|call|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "[EOT]",
    "[EOS]", "<\uff5cend\u2581of\u2581sentence\uff5c>",
})  # fmt: skip
"""A file names one stop token or two, and a model may have more. llama.cpp knows them by text."""
_SAMPLING: Final = {
    "temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}  # fmt: skip


def read_gguf_generation(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Translate a file's metadata. Its values are checked as those of the JSON file are."""
    tokens = metadata.get("tokenizer.ggml.tokens")
    numbered = enumerate(tokens if isinstance(tokens, list) else ())
    named = {text: id_ for id_, text in numbered if isinstance(text, str) and text in END_TOKENS}
    if "<|return|>" in named:  # In gpt-oss, this one ends a message and not the reply.
        named.pop("<|end|>", None)
    stated = (metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom"))
    sampling = {
        option: metadata.get(f"general.sampling.{key}") for option, key in _SAMPLING.items()
    }
    return sampling | {"eos_token_id": [*(i for i in stated if i is not None), *named.values()]}
