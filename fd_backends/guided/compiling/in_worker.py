"""The work that is done in worker processes: planning a grammar, and validating a reply.

A worker serves every model, so its grammars are over a vocabulary of single bytes.
"""

from __future__ import annotations

import dataclasses
import functools
import time

import psutil

from fd_backends.guided import bitmask
from fd_backends.guided.compiling.engine_choice import EngineChooser
from fd_backends.guided.engines.prepared import PreparedGrammar, load_validator
from fd_backends.guided.grammar import Grammar, GrammarError, Vocabulary, one_line
from fd_backends.guided.masks.guide import CUT_SHORT, accepts, next_tokens
from fd_backends.guided.params import Constraint

_BYTES = Vocabulary([bytes([byte]) for byte in range(256)])


@functools.cache
def _chooser(backend: str) -> EngineChooser:
    return EngineChooser(_BYTES, backend)


def plan(constraint: Constraint, backend: str) -> PreparedGrammar | str:
    """Return the prepared form of a constraint's grammar, or the reason for which it is refused.

    The trial compilation shows that the same work will be safe where it cannot be interrupted.
    """
    chooser, process = _chooser(backend), psutil.Process()
    resident = process.memory_info().rss
    try:
        prepared = chooser.plan(constraint)
        engine, started = chooser.engine(prepared.engine), time.thread_time()
        matcher = engine.compile(prepared.source)()
        mask, _ = next_tokens(matcher, _BYTES)
    except GrammarError as error:
        return one_line(error)
    return dataclasses.replace(
        prepared,
        first_bytes=bytes(bitmask.ids(mask).tolist()),
        seconds=time.thread_time() - started,
        memory=max(process.memory_info().rss - resident, 0),
    )


def validate(pickled_validator: bytes, text: str) -> str | None:
    """Return why a reply that its grammar has let end breaks the constraint, or None."""
    return _validator(pickled_validator)(text)


def validate_cut(prepared: PreparedGrammar, text: str) -> str | None:
    """Return why a reply that a stop string has cut breaks the constraint, or None."""
    if not accepts(_grammar(prepared), _BYTES, text):
        return CUT_SHORT
    return validate(prepared.validator, text) if prepared.validator else None


_validator = functools.lru_cache(maxsize=16)(load_validator)


@functools.lru_cache(maxsize=1)
def _grammar(prepared: PreparedGrammar) -> Grammar:
    new_matcher = _chooser("auto").engine(prepared.engine).compile(prepared.source)
    return Grammar(engine=prepared.engine, new_matcher=new_matcher)


def warm_up() -> None:
    """Load what the jobs load on first use, so that no job's time limit pays for it."""
    for backend in ("xgrammar", "guidance"):
        prepared = plan(Constraint("json", '{"type":"array"}', 1), backend)
        assert isinstance(prepared, PreparedGrammar), prepared
        validate_cut(prepared, "[]")
