"""The machine that a kit is for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Final

from packaging.requirements import Requirement
from packaging.version import Version

_OLDEST_GLIBC: Final = 5  # That of manylinux1.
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

    def needs(self, requirement: Requirement, extra: str = "") -> bool:
        """Tell whether a requirement's marker holds on the target.

        pip would test it on this machine instead.
        """
        full_version = f"{self.python_series}.{self.python.micro}"
        return requirement.marker is None or requirement.marker.evaluate(
            {
                "extra": extra,
                "implementation_name": "cpython",
                "implementation_version": full_version,
                "os_name": "posix",
                "platform_machine": self.machine,
                "platform_python_implementation": "CPython",
                "platform_system": "Linux",
                "python_full_version": full_version,
                "python_version": self.python_series,
                "sys_platform": "linux",
            }
        )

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
