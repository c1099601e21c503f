"""What values become on their way to a terminal or into JSON."""

from __future__ import annotations

import re
from typing import Final

MINUS_INFINITY: Final = -9999.0
"""What JSON holds in its place, as in OpenAI's API."""
_CONTROL: Final = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def harmless(text: str) -> str:
    """Escape the control characters in a text, so that printing it cannot steer a terminal."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
