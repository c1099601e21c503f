"""Importing a config class of transformers without its modelling code.

A config's validators import the table of activations, which brings in `torch.distributed.tensor`
and SymPy. That takes a quarter of a small model's start-up, and few configs look at the table.
"""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any, Final

_ACTIVATIONS: Final = "transformers.activations"
_VALIDATORS: Final = "transformers.utils.type_validators"


class _ActivationsOnDemand(Mapping[str, Any]):
    """transformers' own `ACT2FN`, which is imported when it is first looked at."""

    @property
    def _table(self) -> Mapping[str, Any]:
        table: Mapping[str, Any] = importlib.import_module(_ACTIVATIONS).ACT2FN
        return table

    def __getitem__(self, name: str) -> Any:
        return self._table[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._table)

    def __len__(self) -> int:
        return len(self._table)


def import_validators() -> None:
    """Import the configs' validators with such a table. They accept and refuse what they did."""
    # Their other imports come first, so that the stand-in is in place only for a moment.
    for needed in ("configuration_utils", "tokenization_utils_base"):
        importlib.import_module(f"transformers.{needed}")
    stand_in = ModuleType(_ACTIVATIONS)
    vars(stand_in)["ACT2FN"] = _ActivationsOnDemand()
    if _VALIDATORS in sys.modules or sys.modules.setdefault(_ACTIVATIONS, stand_in) is not stand_in:
        return
    try:
        # If another release needs more of the module, the config imports it in the usual way.
        with contextlib.suppress(ImportError):
            importlib.import_module(_VALIDATORS)
    finally:
        del sys.modules[_ACTIVATIONS]
