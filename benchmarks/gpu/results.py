"""The folder of results, to which each stage adds as it goes."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias

from benchmarks.gpu.summary import to_markdown
from fd_backends.contract import ConfigError

Outcome: TypeAlias = Literal["passed", "skipped", "failed", "late", "unfinished", "not run"]
"""A stage is "unfinished" while it runs, and stays so if the script is stopped meanwhile."""


def write_whole(path: Path, text: str) -> None:
    """Replace a file in one move, so that a process which is killed leaves no half of it."""
    draft = path.with_name(f"{path.name}.draft")
    draft.write_text(text, encoding="utf-8", errors="backslashreplace")
    draft.replace(path)


def _without_figures(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_figures(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_figures(item) for item in value]
    return value if isinstance(value, (bool, str)) else None


class Results:
    """Keeps the figures in `speed/gpu.json`, and their tables in `speed/gpu.md`.

    Only one process at a time may write them.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._path = folder / "speed" / "gpu.json"

    def read(self) -> dict[str, Any]:
        """Return all that has been saved so far."""
        try:
            content = json.loads(self._path.read_bytes())
        except FileNotFoundError:
            return {}
        except ValueError as error:
            raise ConfigError(f"{self._path} is damaged: {error}") from error
        if not isinstance(content, dict):
            raise ConfigError(f"{self._path} does not hold this script's results")
        return content

    def begin(self, setup: Mapping[str, Any]) -> None:
        """Record the device and the versions. Results from two setups are never mixed."""
        earlier = self.read()
        for name, value in setup.items():
            if earlier and earlier.get(name) != value:
                raise ConfigError(
                    f"{self.folder} holds results for which {name} is {earlier.get(name)!r}, and "
                    f"now it is {value!r}; choose another folder, or remove these results"
                )
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._write(earlier | dict(setup))

    def add(self, name: str, figure: object) -> None:
        """Save a figure. A rehearsal keeps only its name, since its value describes no chip."""
        content = self.read()
        content[name] = _without_figures(figure) if content["emulated"] else figure
        self._write(content)
        if not isinstance(figure, dict):  # The tables at the end show those.
            print(f"{name}: {'ran (emulated)' if content['emulated'] else figure}", flush=True)

    def set_outcome(
        self, stage: str, outcome: Outcome, note: str = "", seconds: int | None = None
    ) -> None:
        """Save how a stage ended, with a note on why and the time that it took."""
        content = self.read()
        ending = {"outcome": outcome, "note": note, "seconds": seconds}
        content.setdefault("stages", {})[stage] = ending
        self._write(content)

    def outcome(self, stage: str) -> tuple[Outcome, str]:
        """Return how a stage ended when it last ran, with the note on why."""
        ending = self.read().get("stages", {}).get(stage, {"outcome": "not run", "note": ""})
        return ending["outcome"], ending["note"]

    def _write(self, content: dict[str, Any]) -> None:
        write_whole(self._path, json.dumps(content, indent=1) + "\n")
        write_whole(self._path.with_suffix(".md"), to_markdown(content))
