"""Writing to people and programs. Text from users and models is never markup or a control code."""

from __future__ import annotations

import json
import math
import re
import sys
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    from rich.console import Console

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def harmless(text: str) -> str:
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def console(*, stderr: bool = False) -> Console:
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def report(message: str) -> None:
    """One line on standard error."""
    print(harmless(" ".join(message.splitlines())), file=sys.stderr, flush=True)


def write_json(value: Any, file: TextIO | None = None) -> None:
    """One line of strict JSON, where -inf is -9999.0, as in OpenAI's API, and NaN is null."""
    print(
        json.dumps(_finite(value), ensure_ascii=False),
        file=file,
        flush=True,
    )


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return -9999.0 if value < 0 else None
    return list(value) if isinstance(value, bytes) else value
