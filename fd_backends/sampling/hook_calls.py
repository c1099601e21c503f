"""Making a request's hooks, calling them, and checking what they return."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from fd_backends.contract import Floats, Ints, InvalidRequestError
from fd_backends.sampling.hooks import Edits, HookSpec, Processor, RowProcessor, SequenceView
from fd_backends.support import checks

logger = logging.getLogger(__name__)


class HookError(Exception):
    """A hook raised, or returned something unusable."""

    def __init__(self, hook: object, cause: Exception) -> None:
        super().__init__(f"the hook {type(hook).__name__} failed: {type(cause).__name__}: {cause}")
        self.hook = hook


@contextmanager
def calling(hook: object) -> Iterator[None]:
    """Turn any exception inside the `with` block into a `HookError` that names the hook."""
    try:
        yield
    except Exception as error:
        logger.debug("a sampling hook failed", exc_info=True)
        raise HookError(hook, error) from error


def make_hooks(
    field: str,
    specs: Sequence[HookSpec],
    kinds: tuple[type, ...],
    installed: Mapping[str, Callable[..., object]],
) -> tuple[Any, ...]:
    """Turn a request's hook objects and names into hooks, and check that each is of `kinds`."""
    hooks = tuple(_make(field, spec, installed) for spec in specs)
    for hook in hooks:
        if not isinstance(hook, kinds):
            names = " or ".join(kind.__name__ for kind in kinds)
            raise checks.refuse(
                field,
                f"a list of {names} objects, installed names or (name, arguments) pairs",
                hook,
            )
    return hooks


def _make(field: str, spec: object, installed: Mapping[str, Callable[..., object]]) -> object:
    match (spec, {}) if isinstance(spec, str) else spec:
        case (str(name), Mapping() as arguments):
            if name not in installed:
                raise InvalidRequestError(
                    field, f"no hook is named {name!r}; installed are: {', '.join(installed)}"
                )
            try:
                return installed[name](**arguments)
            except Exception as error:
                raise InvalidRequestError(
                    field, f"cannot make the hook {name!r}: {error}"
                ) from error
    return spec


class SparseEdits(NamedTuple):
    """A processor's `Edits`, checked and converted to arrays."""

    ids: Ints
    values: Floats
    """-inf for a ban. An id may occur twice."""
    allowed: Ints | None

    def apply(self, logits: Floats) -> None:
        """Apply the edits to one row of logits on the host, in place."""
        np.add.at(logits, self.ids, self.values)
        if self.allowed is not None:
            kept = logits[self.allowed]
            logits[:] = -np.inf
            logits[self.allowed] = kept


def _ids(name: str, tokens: Collection[int], vocab_size: int) -> Ints:
    ids = np.asarray(tokens if isinstance(tokens, np.ndarray) else list(tokens))
    if ids.size and (
        ids.ndim != 1 or ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= vocab_size
    ):
        raise ValueError(f"Edits.{name} must hold token ids from 0 to {vocab_size - 1}")
    return ids.astype(np.int32)


def call_sparse(hook: Processor, view: SequenceView) -> SparseEdits | None:
    """Ask a processor for its edits to the next token's logits, and check them."""
    with calling(hook):
        edits: object = hook.edits(view)
        if edits is None:
            return None
        if not isinstance(edits, Edits):
            raise TypeError(f"edits() must return Edits or None, not {type(edits).__name__}")
        bias, size = edits.bias or {}, view.vocab_size
        banned = _ids("ban", () if edits.ban is None else edits.ban, size)
        values = np.concatenate(
            [np.array(list(bias.values()), np.float32), np.full(len(banned), -np.inf, np.float32)]
        )
        if not (values < np.inf).all():
            raise ValueError("Edits.bias holds NaN or +inf")
        allowed = None if edits.allow is None else _ids("allow", edits.allow, size)
        return SparseEdits(np.concatenate([_ids("bias", bias, size), banned]), values, allowed)


def call_row(hook: RowProcessor, view: SequenceView, logits: Floats) -> Floats:
    """Have a row processor rewrite a row of logits, and check what it returns."""
    with calling(hook):
        row = np.array(hook.process(view, logits), np.float32)
        if row.shape != (view.vocab_size,):
            raise ValueError(
                f"process() must return {view.vocab_size} logits, not the shape {row.shape}"
            )
        if not (row < np.inf).all():
            raise ValueError("process() returned NaN or +inf")
        return row
