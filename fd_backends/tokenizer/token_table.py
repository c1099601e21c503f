"""The bytes that each token id stands for. Detokenizing and grammars both read this one table."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Final

_REPLACE_EACH_BYTE: Final = "fd_backends.replace_each_byte"
codecs.register_error(
    _REPLACE_EACH_BYTE,
    lambda error: ("\ufffd" * (error.end - error.start), error.end),
)


@dataclass(frozen=True)
class TokenTable:
    """Maps each of a model's token ids to the bytes that it stands for."""

    pieces: list[bytes]
    """The bytes of each of the model's ids. They are empty for an id that the tokenizer lacks."""
    special: frozenset[int]
    """The ids of the special tokens."""
    size: int
    """One more than the tokenizer's highest id. A model's vocabulary may be padded beyond it."""
    decode_alone: Callable[[Sequence[int]], str] | None = None
    """The tokenizer's own decoding of some ids as a whole text. It shows how a text starts."""
    has_byte_fallback: bool = False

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
        is_byte_level, falls_back = '"type": "ByteLevel"' in decoder, '"ByteFallback"' in decoder
        to_bytes = (
            _from_byte_level() if is_byte_level else _from_decoder(tokenizer.decoder, falls_back)
        )
        pieces = [b""] * vocab_size
        for id_, token in vocabulary.items():
            if id_ in added and (is_byte_level or not tokenizer.decoder):
                pieces[id_] = added[id_].content.encode()
            else:
                pieces[id_] = to_bytes(token)
        return cls(
            pieces,
            frozenset(id_ for id_, token in added.items() if token.special),
            max(vocabulary) + 1,
            lambda ids: str(tokenizer.decode([*ids], skip_special_tokens=False)),
            has_byte_fallback=falls_back,
        )

    @cached_property
    def drops_first_space(self) -> bool:
        """Whether decoding leaves out the space that starts a text, as SentencePiece does."""
        words = (
            id_
            for id_, piece in enumerate(self.pieces)
            if piece.startswith(b" ") and piece[1:].isalpha()
        )
        word = next(words, None)
        if word is None and b" " in self.pieces:
            word = len(self.pieces) - 1 - self.pieces[::-1].index(b" ")
        if word is None or self.decode_alone is None:
            return False
        return not self.decode_alone([word]).startswith(" ")

    @property
    def decode_errors(self) -> str:
        """How the tokenizer shows bytes that are no character, as an error handler of `codecs`."""
        return _REPLACE_EACH_BYTE if self.has_byte_fallback else "replace"

    def has_no_text(self, ids: Sequence[int]) -> bool:
        """Whether these are all special tokens, so that whatever follows them starts a text."""
        return self.special.issuperset(ids)

    def opening_piece(self, token: int, blank: int | None) -> bytes:
        """The bytes that a token adds to a text that is still empty.

        `blank` is the token before it, if there was one that decoded to nothing.
        """
        piece = self.pieces[token]
        if not (self.drops_first_space and self.decode_alone and piece.startswith(b" ")):
            return piece
        return self.decode_alone([token] if blank is None else [blank, token]).encode()

    def pieces_of(self, ids: Sequence[int], starts_text: bool) -> list[bytes]:
        """The bytes that each of these tokens adds to a text."""
        pieces, blank = [self.pieces[id_] for id_ in ids], None
        for at, token in enumerate(ids if starts_text else ()):
            if pieces[at]:
                pieces[at], blank = self.opening_piece(token, blank), token
                if pieces[at]:
                    break
        return pieces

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
        try:
            return token.translate(table).encode("latin-1")
        except UnicodeEncodeError:
            return token.encode()

    return to_bytes


def _from_decoder(decoder: Any, byte_fallback: bool) -> Any:
    def to_bytes(token: str) -> bytes:
        if byte_fallback and re.fullmatch(r"<0x[0-9A-Fa-f]{2}>", token):
            return bytes.fromhex(token[3:5])
        # Decoders strip a text's first space, so the token is decoded behind another.
        text: str = decoder.decode(["a", token])[1:] if decoder else f" {token}"
        return text.encode()

    return to_bytes
