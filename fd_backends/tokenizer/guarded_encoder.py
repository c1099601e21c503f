"""Encodes a text in which some control tokens are meant as tokens, and others only as text."""

from __future__ import annotations

import secrets
from collections.abc import Collection
from typing import Any


class GuardedEncoder:
    """Encodes with a twin of a `tokenizers.Tokenizer`, in which control tokens have secret names.

    The tokens that are meant are renamed in the text, and all others then stay text. Encoding the
    text in parts would not do, since tokens merge across the cuts. The twin shares the tokenizer's
    model, so it is quick to make.
    """

    def __init__(self, tokenizer: Any, control_tokens: frozenset[str]) -> None:
        from tokenizers import AddedToken

        self._tokenizer = tokenizer
        self._twin = twin = type(tokenizer)(tokenizer.model)
        for stage in ("normalizer", "pre_tokenizer", "post_processor"):
            if (part := getattr(tokenizer, stage)) is not None:
                setattr(twin, stage, part)
        self._prefix = secrets.token_hex(12)
        self._controls: dict[int, Any] = {}
        twins = {}
        for id_, token in tokenizer.get_added_tokens_decoder().items():
            twins[id_] = token
            if token.content in control_tokens:
                self._controls[id_] = token
                strips = {"lstrip": token.lstrip, "rstrip": token.rstrip}
                twins[id_] = AddedToken(self._name(id_), normalized=False, **strips)
        twin.add_tokens([*twins.values()])
        self._own_ids = {twin.token_to_id(token.content): id_ for id_, token in twins.items()}

    def _name(self, id_: int) -> str:
        return f"<{self._prefix}{id_}>"

    def encode(self, text: str, add_special_tokens: bool, literals: Collection[int]) -> list[int]:
        """Return a text's ids. `literals` are the offsets of the control tokens that are text."""
        [found] = self._tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)
        parts: list[str] = []
        done, is_forged = 0, False
        for id_, (start, end), is_around in _tokens_of(found):
            if is_around or (token := self._controls.get(id_)) is None:
                continue
            if (at := text.find(token.content, start, end)) < 0 or at in literals:
                is_forged = True
                continue
            # A normalizer may have made the space before the token a part of it.
            parts += text[done : start if token.normalized else at], self._name(id_)
            done = at + len(token.content)
        if not is_forged:
            return list(found.ids)
        return self._encode_renamed("".join([*parts, text[done:]]), add_special_tokens)

    def _encode_renamed(self, text: str, add_special_tokens: bool) -> list[int]:
        [found] = self._twin.encode_batch([text], add_special_tokens=add_special_tokens)
        ids = []
        for id_, (start, end), is_around in _tokens_of(found):
            if is_around:
                ids.append(id_)
            elif id_ in self._own_ids:
                ids.append(self._own_ids[id_])
            elif id_ in self._controls and end - start >= len(self._controls[id_].content):
                # The model itself has it as a piece, as a Unigram model does.
                letters = self._controls[id_].content
                ids += [one.id for letter in letters for one in self._twin.model.tokenize(letter)]
            else:
                ids.append(id_)
        return ids


def _tokens_of(encoding: Any) -> zip[tuple[int, tuple[int, int], int]]:
    """Each token's id, its span, and whether it was added around the text."""
    return zip(encoding.ids, encoding.offsets, encoding.special_tokens_mask, strict=True)
