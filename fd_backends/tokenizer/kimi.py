"""Builds Kimi's tokenizer from its table of ranks, without running the code that comes with it."""

from __future__ import annotations

import base64
import json
from pathlib import Path
from typing import Any, Final

RANKS_FILE: Final = "tiktoken.model"

_RESERVED_IDS: Final = 256
_UPPER: Final = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER: Final = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE_WORD: Final = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION: Final = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
SPLIT_PATTERN: Final = (
    rf"\p{{Han}}+|{_BEFORE_WORD}(?:{_UPPER}*{_LOWER}+){_CONTRACTION}"
    rf"|{_BEFORE_WORD}(?:{_UPPER}+{_LOWER}*){_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
"""The pieces within which bytes are merged. No data file of the model holds this."""


def load_kimi_tokenizer(folder: Path) -> Any:
    """Return the transformers tokenizer for `tiktoken.model` and `tokenizer_config.json`."""
    import tokenizers
    import transformers
    from tokenizers import pre_tokenizers

    config = json.loads((folder / "tokenizer_config.json").read_bytes())
    if "tokenization_kimi" not in json.dumps(config.get("auto_map")):
        raise ValueError(
            f"{RANKS_FILE} needs the model's own code, which is never run, and it is not Kimi's; "
            "add a tokenizer.json, or name another tokenizer with --tokenizer"
        )
    vocabulary = _read_ranks(folder / RANKS_FILE)
    model = tokenizers.models.BPE(vocabulary, merges_by_rank(vocabulary), ignore_merges=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(SPLIT_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    named = config.get("added_tokens_decoder", {})
    added = (
        named.get(str(id_), {"content": f"<|reserved_token_{id_}|>", "special": True})
        for id_ in range(len(vocabulary), len(vocabulary) + _RESERVED_IDS)
    )
    tokenizer.add_tokens(
        [
            tokenizers.AddedToken(
                one["content"], special=bool(one.get("special")), normalized=False
            )
            for one in added
        ]
    )
    kept = ("bos_token", "eos_token", "pad_token", "unk_token", "chat_template")
    options = {key: config[key] for key in kept if config.get(key)}
    if (folder / "chat_template.jinja").exists():
        options["chat_template"] = (folder / "chat_template.jinja").read_text("utf-8-sig")
    return transformers.TokenizersBackend(
        tokenizer_object=tokenizer, name_or_path=str(folder), **options
    )


def _read_ranks(path: Path) -> dict[str, int]:
    """Each line has a token's bytes in base 64, and its rank, which is also its id."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    letters: dict[int, str] = bytes_to_unicode()
    words = path.read_text("utf-8-sig").split()
    return {
        base64.b64decode(token, validate=True).decode("latin-1").translate(letters): int(rank)
        for token, rank in zip(words[::2], words[1::2], strict=True)
    }


def merges_by_rank(ranks: dict[str, int]) -> list[tuple[str, str]]:
    """Return the merges of a BPE that joins the two neighbours whose joined token ranks first."""
    return [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
