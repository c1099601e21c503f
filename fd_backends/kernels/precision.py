"""`LowerPrecision`: a kernel's statement that it is known to round more than its type requires."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final, Literal

MAX_FACTOR: Final = 4
"""Beyond this, a wrong kernel could pass for an imprecise one."""
_FINEST_FIRST: Final = ("float32", "float16", "bfloat16")


@dataclass(frozen=True, slots=True)
class LowerPrecision:
    """Widens the limits on one kernel's errors, in its self-test and in the conformance suite.

    The report shows the statement beside the kernel.
    """

    reason: str
    """Where it rounds, such as "it sums the scores in 16 bits"."""
    factor: float = 1
    """How many times the usual error it may make: at most 4."""
    like: Literal["float16", "bfloat16"] | None = None
    """A type whose limits apply where the backend's own is finer. TF32 is like float16."""

    def __post_init__(self) -> None:
        if not isinstance(self.reason, str) or not self.reason.strip():
            raise ValueError("LowerPrecision needs a reason, which conformance reports show")
        if not 1 <= self.factor <= MAX_FACTOR:
            raise ValueError(
                f"LowerPrecision.factor must be from 1 to {MAX_FACTOR}, not {self.factor!r}"
            )
        if self.like not in (None, *_FINEST_FIRST[1:]):
            raise ValueError(f"LowerPrecision.like must be float16 or bfloat16, not {self.like!r}")
        if self.factor == 1 and not self.like:
            raise ValueError("LowerPrecision needs a `factor` above 1, or a type in `like`")

    def __str__(self) -> str:
        if self.factor == 1:
            return f"the error of {self.like}, as {self.reason}"
        return f"{self.factor:g} times the error of {self.like or 'its type'}, as {self.reason}"


def loosest(dtype: str, stated: Iterable[LowerPrecision | None]) -> tuple[str, float]:
    """Return the type whose limits hold a result of these kernels, and the factor on them."""
    given = [one for one in stated if one]
    if likes := [one.like for one in given if one.like]:
        dtype = max(dtype, *likes, key=_FINEST_FIRST.index)
    return dtype, max((one.factor for one in given), default=1)
