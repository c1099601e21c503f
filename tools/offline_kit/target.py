"""The machine that a kit is for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Final

from packaging.version import Version

_OLDEST_GLIBC: Final = 5  # That of manylinux1.
_GLIBCS_OF_UV: Final = (17, 28, *range(31, 41))
_OLDER_NAMES: Final = {5: "manylinux1", 12: "manylinux2010", 17: "manylinux2014"}


@dataclass(frozen=True, kw_only=True, slots=True)
class Target:
    """Describes the machine that a kit is for, which runs Linux and CPython."""

    python: Version
    machine: str
    """What `uname -m` prints there."""
    glibc: Version

    @property
    def python_series(self) -> str:
        """Python's major and minor version, such as "3.12", without the patch level."""
        return f"{self.python.major}.{self.python.minor}"

    def uv_flags(self) -> list[str]:
        """Return the flags with which uv resolves for that machine."""
        minor = max((one for one in _GLIBCS_OF_UV if one <= self.glibc.minor), default=17)
        platform = f"{self.machine}-manylinux_2_{minor}"
        return [f"--python-version={self.python}", f"--python-platform={platform}"]

    def pip_flags(self) -> list[str]:
        """Return the flags with which `pip download` chooses wheels that run there."""
        systems: list[str] = []
        for minor in range(self.glibc.minor, _OLDEST_GLIBC - 1, -1):
            systems += filter(None, [f"manylinux_2_{minor}", _OLDER_NAMES.get(minor)])
        return [
            f"--python-version={self.python}",
            "--implementation=cp",
            "--only-binary=:all:",
            # Vendors' wheels, such as Paddle's, are often tagged just `linux`.
            *(f"--platform={system}_{self.machine}" for system in [*systems, "linux"]),
        ]
