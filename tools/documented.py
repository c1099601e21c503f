"""What the user docs and the examples show, which is what later releases keep working.

The test of the public surface records these names, and the API reference lists what it recorded.
"""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Final

ROOT: Final = Path(__file__).resolve().parent.parent
SNAPSHOT: Final = ROOT / "tests" / "surface" / "snapshot.json"
SPECIFIED_BY_DOCSTRINGS: Final = "fd_backends.contract"
"""A class of this package is shown with all its members, since docs/contract.md refers to them."""

_FOR_CONTRIBUTORS: Final = {"architecture.md", "contributing.md"}
_CODE: Final = re.compile(r"```.*?```|`[^`]+`", re.DOTALL)


def shown_words() -> frozenset[str]:
    """Every identifier, flag and route in the code of a user's page, an example or the scaffold."""
    pages = [path for path in ROOT.glob("docs/*.md") if path.name not in _FOR_CONTRIBUTORS]
    programs = [*ROOT.glob("examples/**/*.py"), *ROOT.glob("fd_backends/cli/templates/*")]
    texts = [path.read_text(encoding="utf-8") for path in programs]
    for page in (ROOT / "README.md", *pages):
        texts += _CODE.findall(page.read_text(encoding="utf-8"))
    code = "\n".join(texts)
    return frozenset(re.findall(r"\w+", code) + re.findall(r"[\w/{}.-]+", code))


def promised_words() -> frozenset[str]:
    """Every identifier in the snapshot's names. One stays there when no page shows it any more."""
    names = json.loads(SNAPSHOT.read_text(encoding="utf-8"))
    return frozenset(re.findall(r"\w+", " ".join(names)))
