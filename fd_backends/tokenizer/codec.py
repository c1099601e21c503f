"""`Codec`: what differs between kinds of tokenizer. `JsonCodec` is the one for `tokenizer.json`."""

from __future__ import annotations

import json
import re
import secrets
import threading
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple, Protocol

from fd_backends.tokenizer.token_table import TokenTable


class Guard(NamedTuple):
    """Says which control tokens in a text are meant as tokens. Any other stays plain text."""

    control_tokens: frozenset[str]
    literals: Collection[int]
    """The offsets at which a user has spelled one of them out."""


class Codec(Protocol):
    """Encodes text for one kind of tokenizer. It is thread-safe, and releases the GIL."""

    table: TokenTable

    def encode(self, text: str, add_special_tokens: bool, guard: Guard | None = None) -> list[int]:
        """Return the token ids of a text."""

    def offsets(self, text: str, add_special_tokens: bool) -> list[int]:
        """Return the character of the text at which each of its tokens starts."""


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern that finds these texts, and prefers the longest as a tokenizer does."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class JsonCodec:
    """Encodes with the `tokenizers` library."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self.table = TokenTable.of(tokenizer, vocab_size)
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder().values()
        self._normalized = {one.content for one in added if one.normalized and tokenizer.normalizer}
        """The added tokens that a text can become without spelling them exactly."""
        self._prefix = secrets.token_hex(12)
        self._lock = threading.Lock()
        self._renamed: tuple[frozenset[str], Any] | None = None

    def encode(self, text: str, add_special_tokens: bool, guard: Guard | None = None) -> list[int]:
        """Return the token ids of a text."""
        tokenizer = self._tokenizer
        if guard and (guard.literals or self._normalized & guard.control_tokens):
            tokenizer = self._with_secret_names(guard.control_tokens)
            text = any_of(guard.control_tokens).sub(
                lambda found: found[0] if found.start() in guard.literals else self._name(found[0]),
                text,
            )
        # Unlike `encode`, the batch call releases the GIL.
        [encoding] = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def offsets(self, text: str, add_special_tokens: bool) -> list[int]:
        """Return the character of the text at which each of its tokens starts."""
        [encoding] = self._tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)
        offsets, end = [], 0
        # A token starts where the last one ended: its own start may skip a leading space.
        for (start, stop), added in zip(
            encoding.offsets, encoding.special_tokens_mask, strict=True
        ):
            offsets.append(end if added else min(start, end))
            end = max(end, stop)
        return offsets

    def _name(self, token: str) -> str:
        return f"<{self._prefix}{self._tokenizer.token_to_id(token)}>"

    def _with_secret_names(self, tokens: frozenset[str]) -> Any:
        """A copy of the tokenizer in which these tokens keep their ids, but no user can spell them.

        Encoding the text in parts would not do, since tokens merge across the cuts.
        """
        with self._lock:
            if self._renamed is None or self._renamed[0] != tokens:
                names = {token: self._name(token) for token in tokens}
                self._renamed = tokens, _renamed(self._tokenizer, names)
            return self._renamed[1]


def _renamed(tokenizer: Any, names: dict[str, str]) -> Any:
    description = json.loads(tokenizer.to_str())
    for token in description["added_tokens"]:
        token["content"] = names.get(token["content"], token["content"])
    model = description["model"]
    if isinstance(model["vocab"], dict):
        model["vocab"] = {names.get(token, token): id_ for token, id_ in model["vocab"].items()}
    else:
        model["vocab"] = [[names.get(token, token), score] for token, score in model["vocab"]]
    if unknown := model.get("unk_token"):
        model["unk_token"] = names.get(unknown, unknown)
    if "merges" in model:
        pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"])
        model["merges"] = [
            pair for pair in pairs if names.keys().isdisjoint([*pair, "".join(pair)])
        ]
    return type(tokenizer).from_str(json.dumps(description))
