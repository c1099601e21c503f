"""The bytes that each token id stands for. Detokenizing and grammars both read this one table."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any


@dataclass(frozen=True)
class TokenTable:
    """Maps each of a model's token ids to the bytes that it stands for."""

    pieces: list[bytes]
    """The bytes of each of the model's ids. They are empty for an id that the tokenizer lacks."""
    special: frozenset[int]
    """The ids of the special tokens."""
    size: int
    """One more than the tokenizer's highest id. A model's vocabulary may be padded beyond it."""

    @classmethod
    def without_tokenizer(cls, vocab_size: int) -> TokenTable:
        """Make the table of a model that has no tokenizer, in which every token is empty."""
        return cls([b""] * vocab_size, frozenset(), vocab_size)

    @classmethod
    def of(cls, tokenizer: Any, vocab_size: int) -> TokenTable:
        """Make the table of a `tokenizers.Tokenizer`, for a model with `vocab_size` logits."""
        added = tokenizer.get_added_tokens_decoder()
        vocabulary = {
            id_: token for token, id_ in tokenizer.get_vocab().items() if id_ < vocab_size
        }
        decoder = (
            json.dumps(json.loads(tokenizer.decoder.__getstate__())) if tokenizer.decoder else ""
        )
        to_bytes = (
            _from_byte_level()
            if '"type": "ByteLevel"' in decoder
            else _from_decoder(tokenizer.decoder, '"ByteFallback"' in decoder)
        )
        pieces = [b""] * vocab_size
        for id_, token in vocabulary.items():
            pieces[id_] = added[id_].content.encode() if id_ in added else to_bytes(token)
        return cls(
            pieces,
            frozenset(id_ for id_, token in added.items() if token.special),
            max(vocabulary) + 1,
        )

    @cached_property
    def texts(self) -> list[str]:
        """The text of each token, with U+FFFD for an incomplete character."""
        return [piece.decode(errors="replace") for piece in self.pieces]

    def text_pieces(self) -> list[bytes]:
        """Return the bytes of each token as a grammar sees them: special tokens are empty."""
        return [b"" if id_ in self.special else piece for id_, piece in enumerate(self.pieces)]


def _from_byte_level() -> Any:
    """Printable Latin-1 bytes stand for themselves; the others take the code points from 256 on."""
    moved = [byte for byte in range(256) if byte <= 0x20 or 0x7F <= byte <= 0xA0 or byte == 0xAD]
    table = dict(enumerate(moved, start=256))

    def to_bytes(token: str) -> bytes:
        latin = token.translate(table)
        return latin.encode("latin-1") if max(latin, default="") <= "\xff" else token.encode()

    return to_bytes


def _from_decoder(decoder: Any, byte_fallback: bool) -> Any:
    def to_bytes(token: str) -> bytes:
        if byte_fallback and re.fullmatch(r"<0x[0-9A-Fa-f]{2}>", token):
            return bytes.fromhex(token[3:5])
        # Decoders strip a text's first space, so the token is decoded behind another.
        text: str = decoder.decode(["a", token])[1:] if decoder else f" {token}"
        return text.encode()

    return to_bytes
