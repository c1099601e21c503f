"""`Codec`: what differs between kinds of tokenizer. `JsonCodec` is the one for `tokenizer.json`."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

import regex

from fd_backends.tokenizer.guarded_encoder import GuardedEncoder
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


@functools.lru_cache(maxsize=16)
def any_of(texts: frozenset[str]) -> regex.Pattern[str]:
    """A pattern that finds these texts, and prefers the longest. It searches without the GIL."""
    longest_first = sorted(texts, key=len, reverse=True)
    return regex.compile("|".join(map(regex.escape, longest_first)) or "(?!)")


class JsonCodec:
    """Encodes with the `tokenizers` library."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self.table = TokenTable.of(tokenizer, vocab_size)
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder().values()
        self._normalized = {one.content for one in added if one.normalized and tokenizer.normalizer}
        """The added tokens that a text can become without spelling them exactly."""
        self._guarded = functools.lru_cache(maxsize=2)(functools.partial(GuardedEncoder, tokenizer))

    def encode(self, text: str, add_special_tokens: bool, guard: Guard | None = None) -> list[int]:
        """Return the token ids of a text."""
        if guard and (guard.literals or self._normalized & guard.control_tokens):
            encoder = self._guarded(guard.control_tokens)
            return encoder.encode(text, add_special_tokens, guard.literals)
        # Unlike `encode`, the batch call releases the GIL.
        [found] = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(found.ids)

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
