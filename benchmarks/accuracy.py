"""How far a quantized model's predictions lie from those of the 16-bit model, on real text."""

from __future__ import annotations

import inspect
import textwrap
from pathlib import Path
from pydoc_data.topics import topics
from typing import Final

import numpy as np
from tokenizers import Tokenizer

from fd_backends.contract import Floats

PASSAGE_TOKENS: Final = 256
_ROOT: Final = Path(__file__).parent.parent
_TOPICS: Final = ("objects", "exceptions", "import", "debugger", "execmodel")


def passages(folder: Path) -> list[list[int]]:
    """Tokenize the beginnings of eight texts that every installation has.

    They are five topics of Python's documentation, a Python module, a licence and one of our pages.
    """
    texts = [" ".join(topics[name].split()) for name in _TOPICS]
    texts.append(inspect.getsource(textwrap))
    texts.append(" ".join((_ROOT / "LICENSE").read_text(encoding="utf-8").split()))
    texts.append((_ROOT / "docs" / "sampling.md").read_text(encoding="utf-8"))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return [tokenizer.encode(text).ids[:PASSAGE_TOKENS] for text in texts]


def _log_softmax(logits: Floats) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


def mean_divergence(reference: Floats, logits: Floats) -> float:
    """Return the mean over positions of KL(reference || logits), in nats.

    The first position is left out. It is the attention sink, where activations of 27,000 nearly
    cancel, and with 8 bits its divergence alone is about half of either engine's sum.
    """
    expected, actual = _log_softmax(reference[1:]), _log_softmax(logits[1:])
    return float((np.exp(expected) * (expected - actual)).sum(axis=1).mean())
