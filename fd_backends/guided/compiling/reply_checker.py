"""Validating finished replies in worker processes, away from the thread that steps the engine."""

from __future__ import annotations

import json
import math
from concurrent.futures import Future
from typing import Final

from fd_backends.guided.compiling import in_worker
from fd_backends.guided.engines.prepared import PreparedGrammar, load_validator
from fd_backends.guided.grammar import Check, finished
from fd_backends.guided.isolation.pool import Job, ProcessPool
from fd_backends.guided.masks.guide import CUT_SHORT
from fd_backends.guided.params import Constraint
from fd_backends.guided.schema.validation import VALIDATION_SECONDS

CHECK_SECONDS: Final = 30.0
"""How long a reply's check may take in all, waiting for a worker included."""
_NO_CHOICE: Final = "the reply is none of the choices"
_MAX_INLINE_CHARACTERS: Final = 1 << 16  # Python parses so much JSON in about a millisecond.


class ReplyChecker:
    """Gives each grammar the function that checks its replies in the background. Thread-safe."""

    def __init__(self, processes: ProcessPool) -> None:
        self._processes = processes

    def for_grammar(self, constraint: Constraint, prepared: PreparedGrammar) -> Check:
        """Return the `Grammar.check` of a compiled constraint."""
        if constraint.kind == "choice":
            choices = frozenset(json.loads(constraint.source))
            return lambda text, cut: finished(
                None if text in choices else CUT_SHORT if cut else _NO_CHOICE
            )

        def check(text: str, cut: bool) -> Future[str | None]:
            if cut:
                return self._submit(prepared, text, cut=True)
            if not prepared.validator:
                return finished(None)
            if constraint.kind == "json_object" and len(text) <= _MAX_INLINE_CHARACTERS:
                return finished(load_validator(prepared.validator)(text))
            return self._submit(prepared, text, cut=False)

        return check

    def _submit(self, prepared: PreparedGrammar, text: str, *, cut: bool) -> Future[str | None]:
        # The validator stops by itself where it can. The margin lets it, and saves the worker.
        seconds = VALIDATION_SECONDS + 0.5
        return self._processes.submit(
            Job(
                function=in_worker.validate_cut if cut else in_worker.validate,
                arguments=(prepared if cut else prepared.validator, text),
                size=len(text) + len(prepared.validator or b""),
                group=prepared,
                seconds=seconds + math.ceil(4 * prepared.seconds) if cut else seconds,
                total_seconds=CHECK_SECONDS,
                subject="checking the reply against its constraint",
            )
        )
