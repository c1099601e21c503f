"""Choosing the wheels that a machine lacks.

pip cannot do this: it resolves for the machine that it runs on, and would bring all that torch
needs, although the other machine has torch. So requirements are followed here, and no further than
to a package that the machine has in a version that fits.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Final

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from tools.offline_kit.errors import KitError
from tools.offline_kit.installed import Installed
from tools.offline_kit.target import Target
from tools.offline_kit.wheels import Wheel

_MOST_PASSES: Final = 50


@dataclass(slots=True)
class Selection:
    """The wheels that a kit carries, and the packages that it leaves out."""

    carried: dict[str, Wheel] = field(default_factory=dict)
    expected: dict[str, SpecifierSet] = field(default_factory=dict)
    """The packages that the machine is trusted to have, with the versions that would do."""


def _fits(version: Version | None, versions: SpecifierSet) -> bool:
    """An unknown version is taken to fit. The kit's script checks it on the machine."""
    return version is None or versions.contains(version, prereleases=True)


class Selector:
    """Works out which wheels a kit must carry, given the packages that the machine has."""

    def __init__(
        self, target: Target, installed: Installed, fetch: Callable[[str, SpecifierSet], Wheel]
    ) -> None:
        self._target, self._installed, self._fetch = target, installed, fetch
        self._fetched: dict[str, list[Wheel]] = defaultdict(list)
        self._narrowed: dict[str, SpecifierSet] = defaultdict(SpecifierSet)

    def select(self, requirements: Sequence[Requirement]) -> Selection:
        """Follow the requirements, and start again whenever one rules out an earlier choice."""
        for _ in range(_MOST_PASSES):
            if selection := self._follow(requirements):
                return selection
        raise KitError(f"the packages' requirements did not settle: {dict(self._narrowed)}")

    def _follow(self, requirements: Sequence[Requirement]) -> Selection | None:
        selection, waiting = Selection(), deque(requirements)
        followed: set[tuple[str, str]] = set()
        while waiting:
            requirement = waiting.popleft()
            name, versions = canonicalize_name(requirement.name), requirement.specifier
            if requirement.url:
                raise KitError(f"{requirement} names a URL, which a kit cannot carry")
            if not self._choose(selection, name, versions):
                self._narrowed[name] &= versions
                return None
            # What an installed package needs is there too, but what its extras need may not be.
            extras = sorted(requirement.extras) + [""] * (name in selection.carried)
            for extra in (extra for extra in extras if (name, extra) not in followed):
                followed.add((name, extra))
                waiting += self._needs(selection, name, extra)
        return selection

    def _choose(self, selection: Selection, name: str, versions: SpecifierSet) -> bool:
        """Add the package to the selection. False if the version chosen earlier does not fit."""
        if name in selection.carried:
            return _fits(selection.carried[name].version, versions)
        versions &= self._narrowed[name]
        if name in selection.expected:
            selection.expected[name] &= versions
            return _fits(self._installed[name], versions)
        if name in self._installed and _fits(self._installed[name], versions):
            selection.expected[name] = versions
        else:
            selection.carried[name] = self._wheel(name, versions)
        return True

    def _needs(self, selection: Selection, name: str, extra: str) -> list[Requirement]:
        needs = self._target.needs
        if wheel := selection.carried.get(name):
            return [one for one in wheel.requirements if needs(one, extra)]
        version = self._installed[name]
        same = SpecifierSet(f"=={version.public}") if version else selection.expected[name]
        listed = self._wheel(name, same).requirements  # This wheel is only read.
        return [one for one in listed if needs(one, extra) and not needs(one)]

    def _wheel(self, name: str, versions: SpecifierSet) -> Wheel:
        for wheel in self._fetched[name]:
            if _fits(wheel.version, versions):
                return wheel
        self._fetched[name].append(wheel := self._fetch(name, versions))
        return wheel
