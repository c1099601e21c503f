"""`Tokenizer`: the model's tokenizer and chat template, if it has them."""

from __future__ import annotations

import copy
import io
import logging
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Final

from fd_backends.contract import InvalidRequestError
from fd_backends.errors import ContextLengthError
from fd_backends.support import checks
from fd_backends.tokenizer.chat_template import ChatPrompt, render_chat
from fd_backends.tokenizer.codec import Codec, JsonCodec
from fd_backends.tokenizer.control_tokens import ControlTokenEscaper
from fd_backends.tokenizer.files import sentencepiece_model
from fd_backends.tokenizer.token_table import TokenTable

logger = logging.getLogger(__name__)

_CHARACTERS_AT_ONCE: Final = 1 << 16


class Tokenizer:
    """Turns text into one model's token ids and back, and renders its chat template.

    It is thread-safe. A model without tokenizer files has one too: `loaded` is then None, tokens
    decode to no text, and a prompt or a chat in text is refused.
    """

    def __init__(self, loaded: Any, vocab_size: int, *, trust_control_tokens: bool = False) -> None:
        self.loaded = loaded
        """The transformers tokenizer, or None if the model has none. It must not be changed."""
        self.table = TokenTable.without_tokenizer(vocab_size)
        """The bytes that each token id stands for."""
        self._trust_control_tokens = trust_control_tokens
        if loaded is not None:
            self._codec = _codec_of(loaded, vocab_size)
            self.table = self._codec.table

    @cached_property
    def callers_copy(self) -> Any:
        """A copy of `loaded` for users, since transformers keeps each call's settings on it."""
        return copy.deepcopy(self.loaded)

    def require(self, field: str) -> None:
        """Refuse the request's `field`, which needs a tokenizer, if the model has none."""
        if self.loaded is None:
            raise InvalidRequestError(
                field, "needs a tokenizer, and this model has none: it takes only token ids"
            )

    def token_id(self, token: str) -> int | None:
        """Return the id of a token, such as `<think>`. None if the model has no such token."""
        id_ = None if self.loaded is None else self.loaded.backend_tokenizer.token_to_id(token)
        return id_ if id_ is not None and id_ < self.table.size else None

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Return the token ids of a text, or of a conversation that `render_chat` returned."""
        self.require("text")
        guard = text.guard if isinstance(text, ChatPrompt) else None
        return self._codec.encode(str(text), add_special_tokens, guard)

    def offsets(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Return the character of a text at which each of its tokens starts."""
        self.require("text")
        return self._codec.offsets(text, add_special_tokens)

    def decode(self, ids: Sequence[int], *, starts_text: bool = True) -> str:
        """Return the text of token ids, with special tokens included.

        A SentencePiece tokenizer drops the space with which a text starts. Ids that continue
        another text keep it, with `starts_text=False`.
        """
        text = io.BytesIO()  # For many pieces, `bytes.join` would hold the GIL far longer.
        text.writelines(self.table.pieces_of(ids, starts_text))
        return text.getvalue().decode(errors=self.table.decode_errors)

    def encode_prompt(
        self, field: str, text: str, limit: int, *, add_special_tokens: bool
    ) -> list[int]:
        """Check and tokenize the text of a request's `field`.

        A text that has far more than `limit` tokens is refused before all of it is tokenized. The
        caller checks the exact length.
        """
        self.require(field)
        checks.text(field, text)
        for warning in text.warnings if isinstance(text, ChatPrompt) else ():
            logger.warning("%s", warning)
        if len(text) > max(limit, _CHARACTERS_AT_ONCE):
            count = 0
            for start in range(0, len(text), _CHARACTERS_AT_ONCE):
                count += len(
                    self.encode(text[start : start + _CHARACTERS_AT_ONCE], add_special_tokens=False)
                )
                if count > 2 * limit + 64:  # A cut between pieces adds only a token or two.
                    raise ContextLengthError.of(field, "has far more tokens than fit", limit)
        return self.encode(text, add_special_tokens=add_special_tokens)

    def encode_end(
        self, field: str, text: str, count: int, *, add_special_tokens: bool
    ) -> list[int]:
        """Return at most `count` tokens from the end of a text, however long that is.

        The special tokens that belong around a text are among them, as when transformers truncates.
        """
        self.require(field)
        # Where a text is cut, its first few tokens may differ, so more are read than are kept.
        characters = (count + 64) * self._longest_piece
        end = text[-characters:] if len(text) > characters else text
        ids = self.encode_prompt(field, end, len(end), add_special_tokens=add_special_tokens)
        if len(ids) <= count:
            return ids
        before = self.frame()[0][: count - 1] if add_special_tokens else []
        return before + ids[len(before) - count :]

    def frame(self) -> tuple[list[int], list[int]]:
        """Return the special tokens that `add_special_tokens` puts before a text, and after it."""
        plain, framed = (self.encode("a", add_special_tokens=added) for added in (False, True))
        start = next(at for at in range(len(framed) + 1) if framed[at : at + len(plain)] == plain)
        return framed[:start], framed[start + len(plain) :]

    @cached_property
    def _longest_piece(self) -> int:
        return max(map(len, self.table.pieces))

    def escaper(
        self, options: Mapping[str, Any], thinking_marks: Collection[str] = ()
    ) -> ControlTokenEscaper | None:
        """Make what keeps one chat's untrusted text as text. None if all text is trusted."""
        if self._trust_control_tokens:
            return None
        template = options.get("chat_template") or self.loaded.chat_template
        return ControlTokenEscaper(self.loaded, str(template), thinking_marks)

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool,
        continue_final_message: bool,
        options: Mapping[str, Any],
        escaper: ControlTokenEscaper | None = None,
    ) -> ChatPrompt:
        """Render a conversation with the chat template, and return the prompt's text.

        Pass the result on unchanged, since it also records which control tokens are only a user's
        text. `options` holds the template's variables, and may hold another `chat_template`.
        Give `escaper` if it has already escaped a part of the conversation.
        Raises `InvalidRequestError` if a message is malformed or the template refuses it.
        """
        self.require("messages")
        return render_chat(
            self.loaded,
            messages,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            options=options,
            escaper=escaper or self.escaper(options),
        )


def _codec_of(loaded: Any, vocab_size: int) -> Codec:
    if (model := sentencepiece_model(Path(loaded.name_or_path))) is None:
        return JsonCodec(loaded.backend_tokenizer, vocab_size)
    from fd_backends.tokenizer.sentencepiece_codec import SentencePieceCodec

    return SentencePieceCodec(model, loaded.backend_tokenizer, vocab_size)
