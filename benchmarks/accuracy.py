"""How far a quantized model's predictions lie from those of the 16-bit model, on real text.

`python -m benchmarks.accuracy` measures the headline's contenders. It times nothing.
"""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import statistics
import textwrap
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated, Final

import numpy as np
import typer
from tokenizers import Tokenizer

from benchmarks.peers.contenders import CONTENDERS, Contender
from benchmarks.peers.models import Model
from benchmarks.peers.results import AccuracyResults
from benchmarks.peers.suites import HEADLINE, SUITES
from fd_backends.contract import Floats
from fd_backends.ops import usable_cpus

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


def logits(
    contender: Contender, model: Model, texts: list[list[int]], every: int = 1, **options: object
) -> list[Floats]:
    """Return the logits at every so many positions of each text, in the first setting."""
    engine = contender.start(model, next(iter(contender.settings)), usable_cpus(), **options)
    with contextlib.closing(engine):
        return [engine.call("logits", tokens, every) for tokens in texts]


def main(
    contenders: Annotated[list[str] | None, typer.Argument(help="As in benchmarks.peers.")] = None,
    layers: Annotated[int | None, typer.Option(min=1, help="Keep only so many.")] = None,
    output: Annotated[
        Path | None,
        typer.Option(help="A JSON file. Its other figures stay if the texts are equal."),
    ] = None,
) -> None:
    """Print each contender's mean KL divergence from our 16-bit model, in nats."""
    suite = SUITES[HEADLINE]
    if unknown := set(contenders or ()) - CONTENDERS.keys():
        raise typer.BadParameter(f"{min(unknown)!r} is not one of {', '.join(CONTENDERS)}")
    model = Model(suite.model.name, layers)
    texts = passages(model.checkpoint())
    digest = hashlib.sha256(repr((model.title, texts)).encode()).hexdigest()[:16]
    results = AccuracyResults(model=model.title, texts_digest=digest, divergences={})
    if (
        output
        and output.exists()
        and (saved := AccuracyResults.read(output)).texts_digest == digest
    ):
        results = saved
    reference = logits(CONTENDERS["16-bit"], model, texts)
    for contender in (CONTENDERS[name] for name in contenders or suite.contenders):
        found = statistics.mean(map(mean_divergence, reference, logits(contender, model, texts)))
        results.divergences[contender.name] = float(f"{found:.3g}")
        print(f"{contender.name}: {found:.3g}", flush=True)
        if output:
            results.write(output)


if __name__ == "__main__":
    typer.run(main)
