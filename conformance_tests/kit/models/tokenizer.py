"""Two tiny tokenizers, byte-level and SentencePiece, with the awkward tokens of real ones."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Final

import tokenizers

from fd_backends.tokenizer.token_table import TokenTable

# A merge of two bytes of a Chinese character or an emoji is a fragment: no text on its own.
_WORDS: Final = (
    "the", " the", "and", " and", "yes", " no", "true", "null", '{"', '":', '",', '"}', "  ",
    "\n\n", "12", "是", "否", "😀",
)  # fmt: skip
_SPACED_WORDS: Final = ("▁y", "▁ye", "▁yes", "▁是")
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


def make_sentencepiece_tokenizer(twin: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """Build a tokenizer in Llama 2's style, whose ids stand for the same bytes as its twin's.

    It puts a space before a text and drops it in decoding, and falls back to bytes. It cannot have
    fragments of several bytes, so words that start with a space take those ids.
    """
    table = TokenTable.of(twin, size := twin.get_vocab_size(with_added_tokens=False))
    words, vocabulary = iter(_SPACED_WORDS), {}
    for id_, piece in enumerate(table.pieces[:size]):
        text = piece.decode(errors="ignore")
        if len(piece) == 1 and not (text and text.isprintable()):
            text = f"<0x{piece[0]:02X}>"
        vocabulary[text.replace(" ", "▁") or next(words)] = id_
    # A newline is a fallback byte, which merges with nothing.
    merges = [
        (word[:-1], word[-1])
        for word in sorted(vocabulary, key=lambda word: word[0] != "▁")
        if word[:-1] in vocabulary and word[-1] in vocabulary
    ]
    model = tokenizers.models.BPE(vocabulary, merges, byte_fallback=True)
    tokenizer, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace("▁", "first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer.add_special_tokens(list(SPECIAL))
    tokenizer.add_tokens([tokenizers.AddedToken(mark, normalized=False) for mark in THINKING])
    return tokenizer


TOKENIZER: Final = make_tokenizer()
TOKENIZERS: Final = {
    "byte-level": TOKENIZER,
    "sentencepiece": make_sentencepiece_tokenizer(TOKENIZER),
}
TOKENIZER_SIZE: Final[int] = TOKENIZER.get_vocab_size()
EOS_IDS: Final[tuple[int, ...]] = tuple(TOKENIZER.get_vocab()[token] for token in SPECIAL[:2])


def write_tokenizer(folder: Path, kind: str = "byte-level") -> None:
    """Save one of the tiny tokenizers into a checkpoint's folder."""
    TOKENIZERS[kind].save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": SPECIAL[0], "chat_template": _TEMPLATE})
    )
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": EOS_IDS}))
