"""Markers that show where a piece of a conversation ends up in the rendered prompt."""

from __future__ import annotations

import re
import secrets
from collections import Counter


class Markers:
    """Makes numbered markers that pass through a template unchanged, and finds them again.

    They are all digits, so no filter such as `trim`, `upper` or `tojson` alters them. They are
    random, so no user can write one.
    """

    def __init__(self) -> None:
        self._prefix = f"{secrets.randbits(80):025}"
        self.pattern = re.compile(rf"{self._prefix}(\d{{7}})")

    def __getitem__(self, number: int) -> str:
        return f"{self._prefix}{number:07}"

    def found_in(self, text: str) -> Counter[int]:
        """How often each number's marker stands in a text."""
        return Counter(map(int, self.pattern.findall(text)))
