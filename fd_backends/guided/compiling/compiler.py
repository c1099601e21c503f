"""Compiling constraints in the background, within limits, with a bounded cache.

A worker process checks a constraint and compiles it as a trial, and is killed if that takes too
much. The trial is over a vocabulary of single bytes, so a thread of this process then compiles the
source that has passed it for the model's tokens.
"""

from __future__ import annotations

import dataclasses
import logging
import math
import re
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from functools import partial
from typing import Final

from fd_backends.guided.compiling import in_worker
from fd_backends.guided.compiling.engine_choice import EngineChooser
from fd_backends.guided.compiling.reply_checker import ReplyChecker
from fd_backends.guided.engines.prepared import PreparedGrammar
from fd_backends.guided.grammar import Grammar, GrammarError, Vocabulary, one_line
from fd_backends.guided.isolation.pool import Job, ProcessPool
from fd_backends.guided.params import Constraint
from fd_backends.guided.threads import DaemonThreadPool, run_into, start_daemon

logger = logging.getLogger(__name__)

COMPILE_SECONDS: Final = 10.0
WORKER_MEMORY: Final = 1 << 30
_CACHED_GRAMMARS: Final = 256
_CACHED_BYTES: Final = 1 << 30
_BYTES_PER_CHARACTER: Final = 256  # What a grammar is charged at least, for the size of its source.
_QUICK_SECONDS: Final = 0.02  # Slower sources are compiled on threads of their own.


class _Failure(str):
    """Says why a trial did not return, which is no verdict on its constraint."""

    __slots__ = ()


class GrammarCompiler:
    """Compiles constraints into grammars in the background, and caches them. Thread-safe.

    Its child processes end with `close`, or once it and its grammars are garbage collected.
    """

    def __init__(self, vocabulary: Vocabulary, backend: str) -> None:
        self.vocabulary = vocabulary
        self._backend = backend
        self._chooser = EngineChooser(vocabulary, backend)
        self._processes = ProcessPool(WORKER_MEMORY)
        self._checker = ReplyChecker(self._processes)
        self._threads: dict[str, DaemonThreadPool] = {}
        self._lock = threading.Lock()
        self._cache: OrderedDict[Constraint, Future[Grammar]] = OrderedDict()
        self._charges: dict[Constraint, int] = {}

    def compile(self, constraint: Constraint) -> Future[Grammar]:
        """Start compiling a constraint, unless it is cached, and return its future grammar.

        The future raises `InvalidRequestError` if the constraint is refused.
        """
        with self._lock:
            if future := self._cache.get(constraint):
                self._cache.move_to_end(constraint)
                return future
            future = self._cache[constraint] = Future()
            future.set_running_or_notify_cancel()  # Requests share it, so none may cancel it.
            self._charge(constraint, 0)
        if _is_trivial(constraint, self._backend):
            plan = partial(in_worker.plan, constraint, self._backend)
            self._compile_on(constraint.kind, constraint, plan, future)
        else:
            job = Job(
                function=in_worker.plan,
                arguments=(constraint, self._backend),
                size=len(constraint.source),
                group=constraint,
                seconds=COMPILE_SECONDS,
                subject="compiling it",
                failure=_Failure,
            )
            self._processes.submit(job).add_done_callback(
                lambda planned: self._after_trial(constraint, planned.result(), future)
            )
        return future

    def close(self) -> None:
        """Kill the worker processes. Unfinished compilations and validations end with an error."""
        self._processes.close()

    def _charge(self, constraint: Constraint, memory: int) -> None:
        """Record a cached grammar's size, and evict the least recently used to make room."""
        if constraint in self._cache:
            self._charges[constraint] = max(memory, len(constraint.source) * _BYTES_PER_CHARACTER)
        while len(self._cache) > _CACHED_GRAMMARS or sum(self._charges.values()) > _CACHED_BYTES:
            self._forget(next(iter(self._cache)))

    def _forget(self, constraint: Constraint) -> None:
        self._cache.pop(constraint, None)
        self._charges.pop(constraint, None)

    def _after_trial(
        self, constraint: Constraint, outcome: PreparedGrammar | str, future: Future[Grammar]
    ) -> None:
        if isinstance(outcome, PreparedGrammar):
            queue = f"{outcome.engine}-{'slow' if outcome.seconds > _QUICK_SECONDS else 'quick'}"
            self._compile_on(queue, constraint, lambda: outcome, future)
            return
        if isinstance(outcome, _Failure):  # The machine may just have been busy.
            with self._lock:
                self._forget(constraint)
        future.set_exception(constraint.refuse(str(outcome)))

    def _compile_on(
        self,
        queue: str,
        constraint: Constraint,
        plan: Callable[[], PreparedGrammar | str],
        future: Future[Grammar],
    ) -> None:
        """Each queue has its own threads, so that loading one engine delays only its grammars."""
        threads = self._threads.setdefault(queue, DaemonThreadPool("fd-backends-compile", limit=2))
        threads.submit(lambda: run_into(future, lambda: self._supervise(constraint, plan)))

    def _supervise(
        self, constraint: Constraint, plan: Callable[[], PreparedGrammar | str]
    ) -> Grammar:
        outcome: Future[Grammar] = Future()
        start_daemon(
            "fd-backends-compile",
            lambda: run_into(outcome, lambda: self._build(constraint, plan())),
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

    def _build(self, constraint: Constraint, prepared: PreparedGrammar | str) -> Grammar:
        if isinstance(prepared, str):
            raise GrammarError(prepared)
        grammar = self._chooser.compile(prepared)
        with self._lock:
            self._charge(
                constraint, 0 if _is_trivial(constraint, self._backend) else prepared.memory
            )
        return dataclasses.replace(grammar, check=self._checker.for_grammar(constraint, prepared))


def _is_trivial(constraint: Constraint, backend: str) -> bool:
    """Whether a constraint is sure to compile in a moment, so that it needs no worker process."""
    kind, source = constraint.kind, constraint.source
    if kind == "regex" and backend != "xgrammar" and len(source) <= 256:
        # llguidance builds a pattern's automaton on demand. Only counted repeats can make it large.
        counts = re.findall(r"(\d+)[\s,]*\}", source)
        return math.prod(max(int(count), 1) for count in counts) <= 256
    return kind == "json_object" or (kind == "choice" and len(source) <= 2048)
