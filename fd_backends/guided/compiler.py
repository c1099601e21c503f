"""Compiling constraints in the background, within a time limit, with a bounded cache."""

from __future__ import annotations

import logging
import threading
from collections import OrderedDict
from concurrent import futures
from concurrent.futures import Future
from typing import Final

from fd_backends.guided.grammar import Grammar, GrammarError, Vocabulary, one_line
from fd_backends.guided.params import Constraint
from fd_backends.guided.routing import Router
from fd_backends.guided.workers import Workers, run_into, start_daemon

logger = logging.getLogger(__name__)

COMPILE_SECONDS: Final = 10.0
_CACHED_GRAMMARS: Final = 256
_CACHED_CHARACTERS: Final = 4 << 20  # A grammar's memory grows with its source.


class GrammarCompiler:
    """Compiles constraints into grammars in the background, and caches them. Thread-safe."""

    def __init__(self, vocabulary: Vocabulary, backend: str) -> None:
        self.vocabulary = vocabulary
        self._router = Router(vocabulary, backend)
        self._workers = Workers("fd-backends-compile", limit=8)
        self._lock = threading.Lock()
        self._cache: OrderedDict[Constraint, Future[Grammar]] = OrderedDict()
        self._characters = 0

    def compile(self, constraint: Constraint) -> Future[Grammar]:
        """Start compiling a constraint, unless it is cached, and return its future grammar.

        The future raises `InvalidRequestError` if the constraint is refused.
        """
        with self._lock:
            if constraint not in self._cache:
                self._cache[constraint] = self._workers.submit(lambda: self._supervise(constraint))
                self._characters += len(constraint.source)
            self._cache.move_to_end(constraint)
            while len(self._cache) > _CACHED_GRAMMARS or self._characters > _CACHED_CHARACTERS:
                self._forget(next(iter(self._cache)))
            return self._cache[constraint]

    def _forget(self, constraint: Constraint) -> None:
        if self._cache.pop(constraint, None):
            self._characters -= len(constraint.source)

    def _supervise(self, constraint: Constraint) -> Grammar:
        outcome: Future[Grammar] = Future()
        start_daemon(
            "fd-backends-compile",
            lambda: run_into(outcome, lambda: self._router.compile(constraint)),
        )
        try:
            grammar = outcome.result(COMPILE_SECONDS)
        except futures.TimeoutError:
            with self._lock:  # The machine may just have been busy.
                self._forget(constraint)
            raise constraint.refuse(
                f"compiling it took more than {COMPILE_SECONDS:g} s; simplify it"
            ) from None
        except BaseException as error:
            raise constraint.refuse(
                one_line(error if isinstance(error, GrammarError) else repr(error))
            ) from error
        for warning in grammar.warnings:
            logger.warning("%s: %s", constraint.field, warning)
        return grammar
