"""What a worker process hands back for a constraint, and the process that steps then compiles."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple


class GrammarSource(NamedTuple):
    """A grammar as text that its engine compiles in native code alone, without holding the GIL."""

    form: Literal["lark", "ebnf", "json_schema", "regex", "structural_tag"]
    text: str
    max_whitespace: int | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class PreparedGrammar:
    """A constraint that has been checked, written for one engine, and compiled once as a trial."""

    engine: str
    source: GrammarSource
    warnings: tuple[str, ...] = ()
    validator: bytes | None = None
    """The pickled function that validates a reply. Only a worker needs to unpickle it."""
    first_bytes: bytes = b""
    """The bytes with which a reply can start."""
    seconds: float = 0.0
    """The CPU time that compiling the source took."""
    memory: int = 0
    """The bytes by which the trial grew its process."""


def load_validator(pickled: bytes) -> Callable[[str], str | None]:
    """Return the function that tells why a reply breaks the constraint."""
    validator: Callable[[str], str | None] = pickle.loads(pickled)
    return validator
