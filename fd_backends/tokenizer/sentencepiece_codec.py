"""`SentencePieceCodec`: encodes for a model whose only tokenizer file is `tokenizer.model`.

transformers converts such a model for the `tokenizers` library, and the result splits some text,
such as indentation, otherwise than the model was trained on. So SentencePiece itself encodes the
text here, and transformers decides only what SentencePiece does not know: the added tokens, the
tokens around a text, and whether a space is put after an added token.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any, Final

from sentencepiece import SentencePieceProcessor, sentencepiece_pb2

from fd_backends.tokenizer.codec import Guard, any_of
from fd_backends.tokenizer.token_table import TokenTable

_SPACE: Final = "▁"


class SentencePieceCodec:
    """Encodes with SentencePiece. `model` is its parsed file, and `converted` is transformers'."""

    def __init__(self, model: Any, converted: Any, vocab_size: int) -> None:
        kinds, size = model.SentencePiece, len(model.pieces)
        added = converted.get_added_tokens_decoder()
        self._model = model
        self._added = {token.content: (id_, token) for id_, token in added.items()}
        self._native = {
            piece.piece
            for piece in model.pieces
            if piece.type in (kinds.NORMAL, kinds.USER_DEFINED)
        }
        """The pieces that SentencePiece finds in a text by itself."""
        self._separators = frozenset(
            token.content
            for id_, token in added.items()
            if id_ >= size or model.pieces[id_].piece != token.content
            or token.content not in self._native
        )  # fmt: skip
        self._processors: dict[tuple[bool, frozenset[str]], Any] = {}

        def spaces(text: str) -> int:
            tokens = converted.encode(text, add_special_tokens=False).tokens
            return "".join(tokens).count(_SPACE) - text.count(_SPACE)

        mark = min(self._separators, default="")
        self._prefixes_text = model.normalizer_spec.add_dummy_prefix and spaces("a") > 0
        self._prefixes_word = self._prefixes_text and spaces(f"{mark}a") > 0
        self._prefixes_space = self._prefixes_word and spaces(f"{mark} a") > 1
        wrapped = converted.encode("a", add_special_tokens=True)
        own = [at for at, around in enumerate(wrapped.special_tokens_mask) if not around]
        self._before, self._after = wrapped.ids[: own[0]], wrapped.ids[own[-1] + 1 :]
        self.table = self._make_table(added, vocab_size)

    def encode(self, text: str, add_special_tokens: bool, guard: Guard | None = None) -> list[int]:
        """Return the token ids of a text."""
        ids: list[int] = []
        for start, end, part in self._split(text, guard):
            ids += [part] if isinstance(part, int) else part.encode([text[start:end]])[0]
        return self._before + ids + self._after if add_special_tokens else ids

    def offsets(self, text: str, add_special_tokens: bool) -> list[int]:
        """Return the character of the text at which each of its tokens starts."""
        offsets: list[int] = []
        for start, end, part in self._split(text, None):
            if isinstance(part, int):
                offsets.append(start)
            else:
                offsets += [start + offset for offset in _offsets(part, text[start:end])]
        if add_special_tokens:
            return [0] * len(self._before) + offsets + [len(text)] * len(self._after)
        return offsets

    def _split(self, text: str, guard: Guard | None) -> Iterator[tuple[int, int, Any]]:
        """Cut a text at its added tokens. Each part has its token's id, or the processor for it."""
        guarded = guard.control_tokens if guard else frozenset()
        start = 0
        for found in any_of(self._separators | guarded).finditer(text):
            if guard and found.start() in guard.literals:
                continue
            (id_, token), end = self._added[found[0]], found.start()
            if token.lstrip:
                end = start + len(text[start:end].rstrip())
            if end > start:
                yield start, end, self._processor(text, start, guarded)
            yield max(start, end), found.end(), id_
            start = _end_of_spaces(text, found.end()) if token.rstrip else found.end()
        if start < len(text):
            yield start, len(text), self._processor(text, start, guarded)

    def _processor(self, text: str, start: int, guarded: frozenset[str]) -> Any:
        """The processor for the part of a text that begins at `start`."""
        after_token = self._prefixes_space if text[start] == " " else self._prefixes_word
        key = after_token if start else self._prefixes_text, guarded & self._native
        if key not in self._processors:
            model = type(self._model)()
            model.CopyFrom(self._model)
            model.normalizer_spec.add_dummy_prefix = key[0]
            for piece in model.pieces if key[1] else ():
                if piece.piece in key[1]:
                    piece.type = piece.CONTROL  # No text is ever encoded as such a piece.
            self._processors[key] = SentencePieceProcessor(model_proto=model.SerializeToString())
        return self._processors[key]

    def _make_table(self, added: dict[int, Any], vocab_size: int) -> TokenTable:
        kinds, own = self._model.SentencePiece, self._model.pieces
        pieces = [b""] * vocab_size
        special = {id_ for id_, token in added.items() if token.special}
        for id_, piece in enumerate(own[:vocab_size]):
            if piece.type == kinds.BYTE:
                pieces[id_] = bytes.fromhex(piece.piece[3:5])
            else:
                pieces[id_] = piece.piece.replace(_SPACE, " ").encode()
            if piece.type in (kinds.CONTROL, kinds.UNKNOWN):
                special.add(id_)
        for content in self._separators:
            if (id_ := self._added[content][0]) < vocab_size:
                pieces[id_] = content.encode()
        processor = self._processor("a", 0, frozenset())

        def decode(ids: Sequence[int]) -> str:
            return (
                str(processor.decode([*ids])) if max(ids) < len(own) else pieces[ids[-1]].decode()
            )

        size = min(vocab_size, max([len(own) - 1, *added]) + 1)
        return TokenTable(pieces, frozenset(special), size, decode, has_byte_fallback=True)


def _end_of_spaces(text: str, start: int) -> int:
    found = re.compile(r"\S").search(text, start)
    return found.start() if found else len(text)


def _offsets(processor: Any, text: str) -> Iterator[int]:
    """SentencePiece counts bytes, and users count characters."""
    [serialized] = processor.encode([text], out_type="serialized_proto")
    data, byte, character = text.encode(), 0, 0
    for piece in sentencepiece_pb2.SentencePieceText.FromString(serialized).pieces:
        character += len(data[byte : piece.begin].decode())
        byte = piece.begin
        yield character
