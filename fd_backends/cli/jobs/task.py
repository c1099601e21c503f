"""`Task`: what a command does with each line, and running many lines at once on an engine."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Final

from fd_backends.cli.jobs.input_file import Line
from fd_backends.engine import Engine, Request, RequestOutput

MAX_WINDOW_BYTES: Final = 128 << 20
"""No further line is read while those that have no row yet take this much memory."""
PROMPT_KEYS: Final = ("text", "prompt", "prompt_token_ids", "messages")


@dataclass(slots=True)
class Work:
    """The requests for one line, and the function that makes its result from their outputs."""

    requests: list[Request]
    summarize: Callable[[list[RequestOutput]], dict[str, Any]]
    outputs: dict[str, RequestOutput] = field(default_factory=dict)

    def take(self, output: RequestOutput) -> dict[str, Any] | None:
        """Add an output. Returns the line's result once all its requests have finished."""
        if (whole := self.outputs.setdefault(output.request_id, output)) is not output:
            whole.add(output)
        if not (output.finished and len(self.outputs) == len(self.requests)):
            return None
        outputs = [self.outputs[request.request_id] for request in self.requests]
        return self.summarize(outputs) if all(one.finished for one in outputs) else None


class Task(ABC):
    """Says how a command turns each line into requests, and their outputs into a result."""

    result_keys: tuple[str, ...]
    """What any result may hold. A line's own keys of these names are never copied."""
    identifying_keys: tuple[str, ...]
    """Each good result has one of these, and no other task's has."""

    @abstractmethod
    def prepare(self, engine: Engine, line: Line) -> Work:
        """Make the requests for a line. Raises `ValueError` if the line is not valid."""

    def settings(self) -> dict[str, Any]:
        """The command's flags that results depend on, by name. A resumed job must repeat them."""
        return {}

    def copied_fields(self, line: Line) -> dict[str, Any]:
        """The fields of a line that its row in the output repeats."""
        replaced = self.replaced_keys(line)
        return {key: value for key, value in line.fields.items() if key not in replaced}

    def replaced_keys(self, line: Line) -> list[str]:
        """The keys of a line that belong to its result."""
        return [key for key in ("line", "error", *self.result_keys) if key in line.fields]

    def lost_keys(self, line: Line) -> list[str]:
        """Those of `replaced_keys` that held the user's own data, which is worth a warning."""
        return self.replaced_keys(line)

    def is_answer(self, line: Line, row: Mapping[str, Any]) -> bool:
        """Whether an earlier run's row, which has the line's own fields, is of this task."""
        return any(key in row for key in ("error", *self.identifying_keys))

    def refusal(self, line: Line, error: ValueError) -> dict[str, Any]:
        """The result of a line that could not run."""
        return {"error": str(error)}

    def answer(self, engine: Engine, lines: Iterable[Line]) -> Iterator[Line]:
        """Run lines on an engine, several at a time, and yield them in order with their results."""
        window: deque[tuple[Line, int]] = deque()  # Each with its number of samples.
        running: dict[str, tuple[Line, Work]] = {}
        unread, most = iter(lines), 4 * (engine.options.max_num_seqs or 1)
        held = samples = 0
        while True:
            while samples < most and held < MAX_WINDOW_BYTES and (line := next(unread, None)):
                window.append((line, count := self._submit(engine, running, line)))
                held, samples = held + line.num_bytes, samples + count
            if not window:
                return
            for output in engine.step():
                owner, work = running[output.request_id]
                owner.result = work.take(output)
                if output.finished:
                    del running[output.request_id]
            while window and window[0][0].result is not None:
                done, count = window.popleft()
                held, samples = held - done.num_bytes, samples - count
                yield done

    def _submit(self, engine: Engine, running: dict[str, tuple[Line, Work]], line: Line) -> int:
        """Returns the line's number of samples. One that is refused counts as one."""
        try:
            line.parse()
            work = self.prepare(engine, line)
        except ValueError as error:
            line.result = self.refusal(line, error)
            return 1
        count = sum(len(request.sequences) for request in work.requests)
        for request in work.requests:
            engine.add(request)
            running[request.request_id] = line, work
        return count


def prompt_of(fields: Mapping[str, Any]) -> tuple[str, Any]:
    """Return the kind of a line's prompt, and its value.

    The kind is "prompt" for a text, "prompt_token_ids" or "messages".
    """
    if len(keys := [key for key in PROMPT_KEYS if fields.get(key) is not None]) != 1:
        raise ValueError(f"it needs exactly one of the keys {', '.join(PROMPT_KEYS)}")
    value = fields[keys[0]]
    if keys == ["prompt"] and isinstance(value, list) and value and isinstance(value[0], dict):
        return "messages", value
    return keys[0].replace("text", "prompt"), value
