"""The model's tokenizer and chat template, if it has them."""

from __future__ import annotations

import codecs
import io
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Final

from fd_backends.contract import ConfigError, InvalidRequestError, ModelError
from fd_backends.errors import ContextLengthError
from fd_backends.support import checks
from fd_backends.tokenizer.messages import checked_message
from fd_backends.tokenizer.token_table import TokenTable

_FILES: Final = ("tokenizer.json", "tokenizer.model", "vocab.json")
_CHARACTERS_AT_ONCE: Final = 1 << 16
_TEMPLATE_ARGUMENTS: Final = (
    "tokenize", "conversation", "return_tensors", "return_dict", "add_generation_prompt",
    "continue_final_message",
)  # fmt: skip


def load_tokenizer(folder: Path) -> Any:
    """Load the transformers tokenizer in a model's folder. Returns None if there is none."""
    if not any((folder / name).exists() for name in _FILES):
        return None
    import transformers

    try:
        # `tokenizer.json` is whole in itself. A model-specific class may rebuild parts of it.
        loader: Any = (
            transformers.TokenizersBackend
            if (folder / _FILES[0]).exists()
            else transformers.AutoTokenizer
        )
        tokenizer = loader.from_pretrained(folder, trust_remote_code=False)
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
    except Exception as error:  # tokenizers raises plain exceptions.
        marked = [
            path.name
            for path in folder.glob("*token*.json")
            if path.read_bytes().startswith(codecs.BOM_UTF8)
        ]
        cause = (
            f"save {', '.join(marked)} without a byte order mark"
            if marked
            else " ".join(str(error).split())
        )
        raise ModelError(f"cannot read the tokenizer files in {folder}: {cause}") from error
    if (template := folder / "chat_template.jinja").exists() and isinstance(
        tokenizer.chat_template, str
    ):
        tokenizer.chat_template = template.read_text(encoding="utf-8-sig")
    return tokenizer


class Tokenizer:
    """Turns text into one model's token ids and back, and renders its chat template.

    It is thread-safe. A model without tokenizer files has one too: `loaded` is then None, tokens
    decode to no text, and a prompt or a chat in text is refused.
    """

    def __init__(self, loaded: Any, vocab_size: int) -> None:
        self.loaded = loaded
        """The transformers tokenizer, or None if the model has none."""
        self.table = (
            TokenTable.without_tokenizer(vocab_size)
            if loaded is None
            else TokenTable.of(loaded.backend_tokenizer, vocab_size)
        )
        """The bytes that each token id stands for."""
        self._template_lock = threading.Lock()

    def require(self, field: str) -> None:
        """Refuse the request's `field`, which needs a tokenizer, if the model has none."""
        if self.loaded is None:
            raise InvalidRequestError(
                field, "needs a tokenizer, and this model has none: it takes only token ids"
            )

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Return the token ids of a text. The model must have a tokenizer; see `require`."""
        # Unlike `encode`, the batch call releases the GIL.
        ids: list[int] = self.loaded.backend_tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )[0].ids
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of token ids, with special tokens included."""
        text = io.BytesIO()  # For many pieces, `bytes.join` would hold the GIL throughout.
        text.writelines(self.table.pieces[id_] for id_ in ids)
        return text.getvalue().decode(errors="replace")

    def encode_prompt(
        self, field: str, text: str, limit: int, *, add_special_tokens: bool
    ) -> list[int]:
        """Check and tokenize the text of a request's `field`.

        A text that has far more than `limit` tokens is refused before all of it is tokenized. The
        caller checks the exact length.
        """
        self.require(field)
        checks.text(field, text)
        if len(text) > max(limit, _CHARACTERS_AT_ONCE):
            count = 0
            for start in range(0, len(text), _CHARACTERS_AT_ONCE):
                count += len(
                    self.encode(text[start : start + _CHARACTERS_AT_ONCE], add_special_tokens=False)
                )
                if count > 2 * limit + 64:  # A cut between pieces adds only a token or two.
                    raise ContextLengthError.of(field, "has far more tokens than fit", limit)
        return self.encode(text, add_special_tokens=add_special_tokens)

    def single_token(self, option: str, text: str | None, usual: str) -> int | None:
        """Look up the token that an engine option names in `text`, or else the `usual` token.

        Raises `ConfigError` if the model lacks a token that the option names. Returns None if it
        lacks the usual one.
        """
        id_ = (
            None
            if self.loaded is None
            else self.loaded.backend_tokenizer.token_to_id(text or usual)
        )
        if id_ is not None and id_ < self.table.size:
            return int(id_)
        if text is not None:
            raise ConfigError(f"{option}={text!r} is not a token of this model")
        return None

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool,
        continue_final_message: bool,
        options: Mapping[str, Any],
    ) -> str:
        """Render a conversation with the chat template, and return the prompt's text.

        `options` holds the template's variables, and may hold another `chat_template`. Raises
        `InvalidRequestError` if a message is malformed or the template refuses it.
        """
        self.require("messages")
        if not self.loaded.chat_template and not options.get("chat_template"):
            raise InvalidRequestError(
                "messages",
                "this model has no chat template; give it a plain prompt (--raw, or `generate`)",
            )
        if taken := options.keys() & _TEMPLATE_ARGUMENTS:
            raise InvalidRequestError(
                "chat_template_kwargs", f"may not hold {', '.join(sorted(taken))}"
            )
        if not (
            turns := [
                checked_message(message) for message in checks.items("messages", messages, 100_000)
            ]
        ):
            raise InvalidRequestError("messages", "is empty")
        try:
            with self._template_lock:
                return str(
                    self.loaded.apply_chat_template(
                        turns,
                        tokenize=False,
                        add_generation_prompt=add_generation_prompt,
                        continue_final_message=continue_final_message,
                        **options,
                    )
                )
        except Exception as error:  # A template may raise anything.
            raise InvalidRequestError(
                "messages", f"the chat template refused them: {error}"
            ) from error
