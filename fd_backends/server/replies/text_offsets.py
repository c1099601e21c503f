"""Counts the `text_offset` of each token in a choice of `/v1/completions`."""

from __future__ import annotations

import codecs
from collections.abc import Container, Iterable

from fd_backends.tokenizer.first_space import FirstSpace
from fd_backends.tokenizer.token_table import TokenTable


class TextOffsets:
    """Follows a text's tokens from chunk to chunk, and says at which character each one starts.

    Tokens in `hidden` are not in the text, so they do not move the offset.
    """

    def __init__(
        self, table: TokenTable, first_space: FirstSpace, hidden: Container[int], start: int = 0
    ) -> None:
        self._first_space, self._hidden, self._offset = first_space, hidden, start
        self._decoder = codecs.getincrementaldecoder("utf-8")(table.decode_errors)

    def of(self, ids: Iterable[int]) -> list[int]:
        """Return the offsets of the text's next tokens."""
        offsets = []
        for id_ in ids:
            offsets.append(self._offset)
            if id_ not in self._hidden:
                self._offset += len(self._decoder.decode(self._first_space.piece(id_)))
        return offsets
