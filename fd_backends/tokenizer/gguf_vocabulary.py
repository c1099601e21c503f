"""Builds the tokenizer that a GGUF file describes, so that it gives llama.cpp's ids."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any, Final

from fd_backends.support.gguf.file import GgufFile
from fd_backends.support.gguf.generation import END_TOKENS, NORMAL_TOKEN
from fd_backends.tokenizer.gguf_splitting import SPLITTINGS
from fd_backends.tokenizer.kimi import merges_by_rank

logger = logging.getLogger(__name__)

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4  # Values of `token_type`.
_SPACE: Final = "\u2581"
_ADVICE: Final = "name the original model with the option tokenizer"


def load_gguf_tokenizer(file: GgufFile) -> Any:
    """Return the transformers tokenizer, with its chat template. None if the file has no tokens."""
    import transformers

    prefix = "tokenizer.ggml."
    keys = {k.removeprefix(prefix): v for k, v in file.metadata.items() if k.startswith(prefix)}
    if not (tokens := keys.get("tokens")):
        return None
    builders = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _gemma4}
    if (kind := keys.get("model")) not in builders:
        raise ValueError(f"tokenizer.ggml.model={kind!r:.40} is not supported; {_ADVICE}")
    keys.setdefault("token_type", [NORMAL_TOKEN] * len(tokens))
    tokenizer, defaults = builders[kind](keys, {text: id_ for id_, text in enumerate(tokens)})
    keys = defaults | keys
    named = {
        f"{ours}_token": tokens[id_]
        for ours, theirs in (("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding"))
        if (id_ := keys.get(f"{theirs}_token_id", len(tokens))) < len(tokens)
    }
    added = _added_tokens(keys, str(file.metadata.get("general.name", "")))
    tokenizer.add_tokens([*added.values()])
    tokenizer.post_processor = _frame(keys)
    loaded = transformers.TokenizersBackend(
        tokenizer_object=tokenizer,
        name_or_path=str(file.paths[0]),
        chat_template=_chat_template(file.metadata),
    )
    for option, text in named.items():  # The constructor would make each a new added token.
        setattr(loaded, option, text)
    return loaded


def _byte_level(keys: dict[str, Any], vocabulary: dict[str, int]) -> tuple[Any, dict[str, Any]]:
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

    if (name := keys.get("pre") or "default") not in SPLITTINGS:
        raise ValueError(f"tokenizer.ggml.pre={name!r:.40} is not supported; {_ADVICE}")
    if name == "default":
        logger.warning("the file names no pre-tokenizer, so its ids may be wrong; %s", _ADVICE)
    rule = SPLITTINGS[name]
    merges = _stored_merges(keys, vocabulary)
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=rule.whole_words))
    if keys.get("normalizer.nfc"):
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, {"add_bos_token": rule.adds_bos}


def _stored_merges(keys: dict[str, Any], vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """A space parts the two tokens of each. The first may itself begin with one."""
    pairs = ((one[: (cut := one.index(" ", 1))], one[cut + 1 :]) for one in keys["merges"])
    return [(a, b) for a, b in pairs if a in vocabulary and b in vocabulary and a + b in vocabulary]


def _sentencepiece(keys: dict[str, Any], vocabulary: dict[str, int]) -> tuple[Any, dict[str, Any]]:
    """It joins the two neighbours that make the token with the highest score."""
    scores = keys.get("scores") or [0] * len(keys["tokens"])
    # Among equals, a run such as one of spaces grows from the left.
    order = sorted(vocabulary, key=lambda text: (-scores[vocabulary[text]], -len(text)))
    merges = merges_by_rank({text: rank for rank, text in enumerate(order)})
    tokenizer = _with_byte_fallback(vocabulary, merges, keys.get("add_space_prefix", True))
    ids = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return tokenizer, ids | {"add_bos_token": True}


def _gemma4(keys: dict[str, Any], vocabulary: dict[str, int]) -> tuple[Any, dict[str, Any]]:
    from tokenizers import Regex, pre_tokenizers

    tokenizer = _with_byte_fallback(vocabulary, _stored_merges(keys, vocabulary), False)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    keys["add_bos_token"] = True  # Early files deny it, and llama.cpp overrules them.
    return tokenizer, {}


def _with_byte_fallback(
    vocabulary: dict[str, int], merges: list[tuple[str, str]], adds_space: bool
) -> Any:
    """With `adds_space`, one goes before the text, and after each added token that text follows."""
    from tokenizers import Tokenizer, decoders, models, normalizers

    unknown = "<unk>" if "<unk>" in vocabulary else None
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))
    before: list[Any] = [normalizers.Replace(" ", _SPACE)]
    after: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_space:
        before.insert(0, normalizers.Prepend(_SPACE))
        after.append(decoders.Strip(" ", 1, 0))
    tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(before), decoders.Sequence(after)
    return tokenizer


def _added_tokens(keys: Mapping[str, Any], model_name: str) -> dict[str, Any]:
    """The tokens that are found in a text before it is cut into words."""
    from tokenizers import AddedToken

    # In Phi-3, most of them take the spaces that follow. Only the model's name tells.
    is_phi3 = any(name in model_name.lower() for name in ("phi-3", "phi3"))
    added = {}
    for text, kind in zip(keys["tokens"], keys["token_type"], strict=True):
        is_special = kind in (_UNKNOWN, _CONTROL) or (kind == NORMAL_TOKEN and text in END_TOKENS)
        if text and (is_special or kind == _USER_DEFINED):
            strips = is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>")
            added[text] = AddedToken(text, special=is_special, normalized=False, rstrip=strips)
    return added


def _frame(keys: Mapping[str, Any]) -> Any:
    """What `add_special_tokens` puts around a text."""
    from tokenizers import processors

    ids = {end: keys[f"{end}_token_id"] for end in ("bos", "eos") if keys.get(f"add_{end}_token")}
    template = [part for part in ("bos", "$A", "eos") if part == "$A" or part in ids]
    special = [{"id": end, "ids": [i], "tokens": [keys["tokens"][i]]} for end, i in ids.items()]
    return processors.TemplateProcessing(single=template, special_tokens=special)


def _chat_template(metadata: Mapping[str, Any]) -> str | dict[str, str] | None:
    """The template, or all of them by name if there are others, such as one for tools."""
    key = "tokenizer.chat_template"
    others = {k.removeprefix(f"{key}."): v for k, v in metadata.items() if k.startswith(f"{key}.")}
    if not others:
        return metadata.get(key)
    return others | ({"default": metadata[key]} if key in metadata else {})
