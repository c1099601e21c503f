"""vLLM's `tokenization_kwargs`, which say how one call's prompts become tokens."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fd_backends.contract import InvalidRequestError
from fd_backends.sampling import SamplingParams
from fd_backends.support import checks


@dataclass(frozen=True, slots=True)
class Tokenization:
    """The checked `tokenization_kwargs` of one call. None leaves a setting at its default."""

    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None

    @classmethod
    def read(cls, keywords: Mapping[str, Any] | None) -> Tokenization:
        """Check the keywords. Raises `InvalidRequestError` for one that this engine lacks."""
        if keywords is None:
            return cls()
        if not isinstance(keywords, Mapping):
            raise checks.refuse("tokenization_kwargs", "a dict", keywords)
        rest = {name: value for name, value in keywords.items() if value is not None}
        special, kept = (
            rest.pop("add_special_tokens", None),
            rest.pop("truncate_prompt_tokens", None),
        )
        if rest:
            raise InvalidRequestError(
                "tokenization_kwargs",
                f"takes only add_special_tokens and truncate_prompt_tokens, not {[*rest]!r:.80}",
            )
        if special is not None:
            special = checks.boolean("add_special_tokens", special)
        return cls(special, kept)

    def applied_to(self, params: SamplingParams) -> SamplingParams:
        """Return the params with this truncation. The caller's own object is not changed."""
        if self.truncate_prompt_tokens is None:
            return params
        if params.truncate_prompt_tokens not in (None, self.truncate_prompt_tokens):
            raise InvalidRequestError(
                "truncate_prompt_tokens", "differs between SamplingParams and tokenization_kwargs"
            )
        copy = params.clone()  # Assigning checks this one field, and not all for each prompt.
        copy.truncate_prompt_tokens = self.truncate_prompt_tokens  # type: ignore[misc]
        return copy
