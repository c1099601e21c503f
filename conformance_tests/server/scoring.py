"""Prompt logprobs, alone and under load."""

from __future__ import annotations

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Final

import numpy as np

from conformance_tests.kit.models.checkpoints import Model
from conformance_tests.kit.references import oracle
from conformance_tests.kit.tolerances import TOLERANCES
from conformance_tests.server.client import Client, FindingError

_TEXT: Final = (
    "The tide came in twice a day, and each time it left a line of weed and shells on the sand. "
    "Children walked along that line at dawn, looking for glass that the sea had worn smooth."
)
_CROWD: Final = 6
_LONG_WORDS: Final = 700


@dataclass(kw_only=True)
class Reference:
    """What the server's logprobs are held against."""

    model: Model | None
    absence: str
    """Why there is no model."""
    dtype: str
    """The type that the server computes in."""
    worst: float | None = None

    @property
    def limit(self) -> float:
        """How far a logprob may be off, in nats."""
        tolerance = TOLERANCES[self.dtype]
        return tolerance.logprob if self.model and not self.model.real else tolerance.real_logprob

    def compare(self, ids: list[int], values: list[float]) -> str:
        """`values` are for each id but the first."""
        if not self.model:
            return f"not compared with transformers: {self.absence}"
        if max(ids) >= self.model.config["vocab_size"]:
            raise FindingError("wrong", "the ids", "those of --model", f"the id {max(ids)}")
        rows = list(range(0, len(values), -(-len(values) // 64)))
        if self.model.has_experts and not self.model.real:
            is_clear = self.model.routing(ids).clear_rows(self.dtype)
            rows = [row for row in rows if is_clear[row]]
        logprobs = oracle.log_softmax(self.model.logits(ids, rows))
        expected = logprobs[range(len(rows)), [ids[row + 1] for row in rows]]
        errors = np.nan_to_num(np.abs(np.array(values)[rows] - expected), nan=np.inf)
        self.worst, at = max(self.worst or 0, float(errors.max())), int(errors.argmax())
        if errors[at] > self.limit:
            wanted = f"{expected[at]:.6g} within {self.limit:g}"
            subject = f"the logprob of prompt token {rows[at] + 1}"
            raise FindingError("wrong", subject, wanted, f"{values[rows[at]]:.6g}")
        return "compared with transformers"

    def prompt(self, text: str) -> str | list[int]:
        """Token ids where they are known, so that another tokenizer is not taken for a fault."""
        if not self.model:
            return text
        import transformers

        ids: list[int] = transformers.AutoTokenizer.from_pretrained(self.model.folder).encode(text)
        return ids


def _own_logprobs(choice: dict[str, Any], prompt: str | list[int], top: int) -> list[float]:
    if not (entries := choice.get("prompt_logprobs")):
        raise FindingError("ignored", "prompt_logprobs", "a list in the choice", repr(entries))
    count = len(prompt) if isinstance(prompt, list) else choice["usage"]["prompt_tokens"]
    if len(entries) != count or entries[0] is not None:
        actual = f"{len(entries)}, the first being {entries[0]!r:.80}"
        raise FindingError("wrong", "prompt_logprobs", f"{count} entries, the first null", actual)
    values = []
    for at, entry in enumerate(entries[1:], 1):
        own = entry.get(str(prompt[at])) if isinstance(prompt, list) else next(iter(entry.values()))
        if own is None or len(entry) not in (top, top + 1) or not own["logprob"] <= 1e-6:
            wanted = f"the prompt's token and the top {top}, with logprobs up to 0"
            raise FindingError("wrong", f"prompt_logprobs[{at}]", wanted, f"{entry!r:.200}")
        values.append(own["logprob"])
    return values


def check_prompt_logprobs(client: Client, reference: Reference) -> str:
    """`prompt_logprobs` scores each prompt token, as transformers does."""
    prompt = reference.prompt(_TEXT)
    values = _own_logprobs(client.ask(prompt, max_tokens=1, prompt_logprobs=2), prompt, 2)
    return reference.compare(prompt if isinstance(prompt, list) else [], values)


def check_echo(client: Client, reference: Reference) -> str:
    """`echo` with `logprobs` scores the prompt and one new token, as evaluation harnesses need."""
    prompt = reference.prompt(_TEXT)
    choice = client.ask(prompt, max_tokens=1, echo=True, logprobs=1)
    values = (choice.get("logprobs") or {}).get("token_logprobs") or []
    count = 1 + (len(prompt) if isinstance(prompt, list) else choice["usage"]["prompt_tokens"])
    if len(values) != count:
        outcome: Any = "ignored" if len(values) <= 1 else "wrong"
        raise FindingError(outcome, "token_logprobs", f"{count} entries", str(len(values)))
    return reference.compare(prompt if isinstance(prompt, list) else [], values[1:-1])


def _reply_logprobs(choice: dict[str, Any]) -> list[tuple[str, float]]:
    """llama.cpp gives them in chat's form."""
    found = choice.get("logprobs") or {}
    if "content" in found:
        return [(item["token"], item["logprob"]) for item in found["content"]]
    return list(zip(found.get("tokens", ()), found.get("token_logprobs", ()), strict=True))


def check_load(client: Client, reference: Reference) -> str:
    """Long prompts are answered, and scored rightly, beside each other. Drift is only measured."""
    # One word may take several tokens.
    length = min(_LONG_WORDS, ((client.max_model_len or 1 << 20) - 32) // 6)
    words = _TEXT.split()
    texts = [" ".join(random.Random(n).choices(words, k=length - n)) for n in range(_CROWD)]
    prompts, fields = [*map(reference.prompt, texts)], {"max_tokens": 16}
    for field, value in (("logprobs", 1), ("prompt_logprobs", 0)):
        with contextlib.suppress(FindingError):  # Other checks judge these; load can do without.
            if client.ask(_TEXT, chat=False, max_tokens=1, **{field: value}).get(field):
                fields[field] = value
    scored = "prompt_logprobs" in fields
    with ThreadPoolExecutor(_CROWD) as pool:
        together = list(pool.map(lambda prompt: client.ask(prompt, **fields), prompts))  # type: ignore[arg-type]
    drifts, changed, compared = [], 0, ""
    for number, (prompt, crowded) in enumerate(zip(prompts, together, strict=True)):
        alone = client.ask(prompt, **fields)  # type: ignore[arg-type]
        changed += alone["text"] != crowded["text"]
        for (token, value), (other, again) in zip(
            *map(_reply_logprobs, (alone, crowded)), strict=False
        ):
            if token != other:
                break
            drifts.append(abs(value - again))
        if scored:
            values = _own_logprobs(crowded, prompt, 0)
            drifts += np.abs(np.subtract(values, _own_logprobs(alone, prompt, 0))).tolist()
            if number in (0, _CROWD - 1):
                compared = "; " + reference.compare(
                    prompt if isinstance(prompt, list) else [], values
                )
    drift = f"logprobs drifted by up to {max(drifts):.2g}" if drifts else "no logprobs came"
    return f"against each alone, {drift}, and {changed} of {_CROWD} texts changed{compared}"
