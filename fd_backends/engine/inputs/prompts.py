"""The forms in which a prompt may be given, and how each becomes token ids."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set, Sized
from typing import Any, Final, TypeAlias

from typing_extensions import NotRequired, TypedDict

from fd_backends.contract import InvalidRequestError
from fd_backends.errors import ContextLengthError
from fd_backends.support import checks
from fd_backends.tokenizer import Tokenizer

_MULTI_MODAL_KEYS: Final = ("multi_modal_data", "multi_modal_uuids", "mm_processor_kwargs")


class TextPrompt(TypedDict):
    """A prompt that is text."""

    prompt: str
    cache_salt: NotRequired[str]
    """The prompt shares cached prefixes only with prompts that have the same salt."""


class TokensPrompt(TypedDict):
    """A prompt that has been tokenized already."""

    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    """The text that the ids came from. It is only passed on to `RequestOutput.prompt`."""
    cache_salt: NotRequired[str]
    """The prompt shares cached prefixes only with prompts that have the same salt."""


Prompt: TypeAlias = str | Sequence[int] | Mapping[str, Any]
"""Text, token ids, a `TextPrompt` or a `TokensPrompt`."""


def read_prompt(
    prompt: Any, tokenizer: Tokenizer, limit: int, *, add_special_tokens: bool, keep: int | None
) -> tuple[str | None, tuple[int, ...]]:
    """Return a prompt's text, if it has one, and from 1 to `limit` checked token ids.

    With `keep`, only that many tokens are left, from the prompt's end.
    """
    text, ids = _text_and_ids(prompt)
    if ids is None:
        assert text is not None
        if keep is None or keep > limit:
            ids = tokenizer.encode_prompt(
                "prompt", text, limit, add_special_tokens=add_special_tokens
            )
        else:
            ids = tokenizer.encode_end("prompt", text, keep, add_special_tokens=add_special_tokens)
    if keep and len(ids) > keep:
        ids = ids[-keep:]
    if len(ids) > limit:
        raise ContextLengthError.of("prompt", f"has {len(ids):,} tokens", limit)
    if len(ids) == 0:
        raise InvalidRequestError(
            "prompt", f"has 0 tokens; it needs from 1 to max_model_len={limit}"
        )
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    return text, checks.token_ids("prompt", ids, len(tokenizer.table.pieces))


def read_cache_salt(prompt: Any) -> str:
    """Return a prompt's own salt. That is empty if it has none."""
    if not isinstance(prompt, Mapping) or (salt := prompt.get("cache_salt")) is None:
        return ""
    return checks.text("cache_salt", salt)


def _text_and_ids(prompt: Any) -> tuple[str | None, Any]:
    text = None
    if isinstance(prompt, Mapping):  # As in vLLM, a key may be there and unset.
        prompt = {key: value for key, value in prompt.items() if value is not None}
        prompt.pop("cache_salt", None)
        for key in _MULTI_MODAL_KEYS:
            if not isinstance(data := prompt.pop(key, {}), Mapping) or data:
                raise InvalidRequestError(key, "must be empty, since this engine reads only text")
    if isinstance(prompt, Mapping) and prompt and prompt.keys() <= {"prompt", "prompt_token_ids"}:
        if not isinstance(prompt.get("prompt", ""), str):
            raise checks.refuse("prompt", "text", prompt["prompt"])
        if isinstance(ids := prompt.get("prompt_token_ids"), str):
            raise checks.refuse("prompt_token_ids", "a list of token ids", ids)
        text = prompt.get("prompt")
        prompt = prompt.get("prompt_token_ids", text)
    if isinstance(prompt, str | list | tuple) and not prompt:
        raise InvalidRequestError("prompt", "is empty")
    if isinstance(prompt, str):
        return prompt, None
    if isinstance(prompt, bytes | Mapping | Set) or not isinstance(prompt, Sized):
        raise checks.refuse("prompt", "text or a list of token ids", prompt)
    return text, prompt
