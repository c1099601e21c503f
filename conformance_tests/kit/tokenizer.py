"""A tiny byte-level tokenizer, with the awkward tokens that real ones have."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Final

import tokenizers

# A merge of two bytes of a Chinese character or an emoji is a fragment: no text on its own.
_WORDS: Final = (
    "the", " the", "and", " and", "yes", " no", "true", "null", '{"', '":', '",', '"}', "  ",
    "\n\n", "12", "是", "否", "😀",
)  # fmt: skip
SPECIAL: Final = ("<|end|>", "<|eot|>", "<|turn|>")
THINKING: Final = ("<think>", "</think>")
_TEMPLATE: Final = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|eot|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def make_tokenizer() -> tokenizers.Tokenizer:
    """Build the tiny models' byte-level tokenizer."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    vocabulary = {letter: id_ for id_, letter in enumerate(sorted(byte_level.alphabet()))}
    merges = []
    for word in _WORDS:
        [(letters, _)] = byte_level.pre_tokenize_str(word)
        for end in range(2, min(len(letters), 3 if word == "😀" else 9) + 1):
            if letters[:end] not in vocabulary:
                vocabulary[letters[:end]] = len(vocabulary)
                merges.append((letters[: end - 1], letters[end - 1]))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = byte_level
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL))
    tokenizer.add_tokens(list(THINKING))
    return tokenizer


TOKENIZER: Final = make_tokenizer()
TOKENIZER_SIZE: Final[int] = TOKENIZER.get_vocab_size()
EOS_IDS: Final[tuple[int, ...]] = tuple(TOKENIZER.get_vocab()[token] for token in SPECIAL[:2])


def write_tokenizer(folder: Path) -> None:
    """Save the tiny models' tokenizer into a checkpoint's folder."""
    TOKENIZER.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": SPECIAL[0], "chat_template": _TEMPLATE})
    )
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": EOS_IDS}))
