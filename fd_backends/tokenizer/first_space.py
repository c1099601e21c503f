"""Drops the space that starts a text, where a SentencePiece tokenizer would."""

from __future__ import annotations

from collections.abc import Callable

from fd_backends.tokenizer.token_table import TokenTable


class FirstSpace:
    """Gives the bytes that a reply's first tokens add to its text.

    A guided answer must meet its constraint as it stands. So it loses one space byte, wherever it
    starts, unless `keeps_space` says that its grammar has counted that space.
    """

    def __init__(
        self,
        table: TokenTable,
        *,
        starts_text: bool,
        is_guided: bool,
        keeps_space: Callable[[], bool] = lambda: False,
    ) -> None:
        self._keeps_space = keeps_space
        self._table = table
        self._is_guided = is_guided and table.drops_first_space
        self._opens_text = starts_text and table.drops_first_space
        self._opens_answer = self._is_guided
        self._blank_token: int | None = None
        self.is_pending = self._opens_text or self._opens_answer
        """Whether `piece` may still differ from a token's usual bytes."""

    def piece(self, token: int, *, is_answer: bool = True) -> bytes:
        """The bytes that the reply's next visible token adds."""
        piece = self._table.pieces[token]
        if self._opens_answer and is_answer:
            self._opens_text = self._opens_answer = False
            piece = piece if self._keeps_space() else piece.removeprefix(b" ")
        elif self._opens_text:
            piece = self._table.opening_piece(token, self._blank_token)
            self._opens_text, self._blank_token = not piece, token
        self.is_pending = self._opens_text or self._opens_answer
        return piece

    def await_answer(self) -> None:
        """Note that all text so far was thinking, so the answer has yet to start."""
        self._opens_answer = self._is_guided
        self.is_pending = self._opens_text or self._opens_answer
