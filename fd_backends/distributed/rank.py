"""A rank's process. It runs each call that the driver sends on the runner that the call names."""

from __future__ import annotations

import dataclasses
import pickle
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from fd_backends.contract import FDBackendsError, ModelRunner, StepResult
from fd_backends.distributed.group import Progress


class _Hosted:
    """Holds a rank's runner, and its steps in flight under the driver's numbers for them."""

    def __init__(
        self, runner: ModelRunner[Any], is_first: bool, send: Callable[[Any], None]
    ) -> None:
        self._runner = runner
        self._is_first = is_first
        self._send = send
        self._steps: dict[int, Any] = {}

    def call(self, method: str, step: int | None, args: tuple[Any, ...], options: Any) -> Any:
        """Call a method of the runner.

        `step` is the driver's number for the step, if it has one.
        """
        if method == "architectures":
            return list(self._runner.architectures)
        if method in ("quantizes", "narrows_cache"):
            return getattr(self._runner, method)
        if method == "on_each_rank":
            return args[0](self._runner, *args[1:])
        if method == "load_model" and self._is_first:  # All ranks load their parts at one pace.
            spec = dataclasses.replace(args[0], on_progress=lambda *at: self._send(Progress(*at)))
            return self._runner.load_model(spec)
        if step is None:
            return getattr(self._runner, method)(*args, **options)
        if method == "forward":
            self._steps[step] = self._runner.forward(*args)
            return None
        if method != "collect":
            return getattr(self._runner, method)(self._steps[step], *args)
        result = self._runner.collect(self._steps.pop(step))
        return result if self._is_first else StepResult(token_ids=result.token_ids)


def main(driver: Connection) -> None:
    """Answer the driver's calls, one at a time, until it closes the connection."""

    def send(message: Any) -> None:
        driver.send_bytes(pickle.dumps(message))

    hosted: dict[int, _Hosted] = {}
    while True:
        try:
            message = driver.recv_bytes()
        except (EOFError, ConnectionError):
            return
        try:
            number, method, step, args, options = pickle.loads(message)
            if method == "create":
                backend, chosen = args
                hosted[number] = _Hosted(
                    backend.create_runner(chosen), chosen.rank.index == 0, send
                )
                answer = None
            else:
                runner = hosted.pop(number) if method == "close" else hosted[number]
                answer = runner.call(method, step, args, options)
        except FDBackendsError as error:
            answer = error
        except Exception as error:  # A framework's own exceptions may not pickle.
            answer = RuntimeError("".join(traceback.format_exception(error, limit=-3)))
        send(answer)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
