"""Speculative decoding on `cpu`, against plain decoding: `python -m benchmarks.speculation`.

Each workload also checks that the replies are the same.
"""

from __future__ import annotations

import json
import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Final

import typer

from benchmarks.peers.results import processor_name
from fd_backends import LLM, GuidedDecodingParams, RequestOutput, SamplingParams

MODEL: Final = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_CONFIGS: Final[dict[str, dict[str, Any]]] = {
    "draft_model": {"method": "draft_model", "model": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "ngram": {"method": "ngram"},
}
_CHATS: Final = (
    "Explain why the sky is blue.",
    "Give me advice on how to prepare for a job interview.",
    "Write a Python function that checks whether a number is prime.",
)
_EDITS: Final = (
    "Rename the variable `total` to `result` in this function. Reply with only the code.\n\n"
    "def mean_of_positive(values):\n    total = 0\n    count = 0\n    for value in values:\n"
    "        if value > 0:\n            total += value\n            count += 1\n"
    '    if count == 0:\n        raise ValueError("no positive values")\n    return total / count',
    "Correct the spelling in this text. Reply with only the corrected text.\n\nThe library opens "
    "at nine in the morning and closes at six. Members may borow up to five books at a time, for "
    "three weeks. Books that are returned late cost ten cents a day. The reading room on the "
    "secnd floor is for quiet study, and food is not allowed there.",
)
_RECORDS: Final = (
    "Extract the order as JSON.\n\nOrder 58213 is for two oak dining chairs at 149 euros each. "
    "It goes by express delivery to 14 Harbour Street in Rotterdam, and has been paid.",
    "Extract the order as JSON.\n\nWe have not yet been paid for order 77410: one standing desk "
    "lamp at 89 euros, to be sent by standard delivery to 230 Mill Lane in Leeds.",
)
_ORDER_FIELDS: Final = {
    "order_number": "integer", "product_name": "string", "quantity": "integer",
    "unit_price": "number", "delivery_method": "string", "street_address": "string",
    "city": "string", "is_paid": "boolean",
}  # fmt: skip
_ORDER: Final = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in _ORDER_FIELDS.items()},
    "required": [*_ORDER_FIELDS],
    "additionalProperties": False,
}
_TOPICS: Final = (
    "tides", "rainbows", "volcanoes", "vaccines", "inflation", "magnets", "glaciers", "batteries",
    "eclipses", "yeast", "radar", "compilers", "bridges", "seasons", "lasers", "earthquakes",
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class Work:
    """Some prompts, which are answered one at a time unless they are a batch."""

    name: str
    method: str
    prompts: tuple[str, ...]
    params: dict[str, Any] = field(default_factory=dict)
    quantization: str | None = None
    is_batch: bool = False


# At this temperature nearly every token is equally likely, so no guess is right.
_NOISE: Final = {"temperature": 100, "ignore_eos": True}
_CROWD: Final = tuple(f"Explain how {topic} work." for topic in _TOPICS)
WORKLOADS: Final = (
    Work("One greedy chat", "draft_model", _CHATS),
    Work("One chat at temperature 0.7", "draft_model", _CHATS, {"temperature": 0.7}),
    Work("Nothing accepted", "draft_model", _CHATS[:1], _NOISE),
    Work("16 sequences", "draft_model", _CROWD, {"max_tokens": 24}, is_batch=True),
    Work("Editing a function or a text", "ngram", _EDITS),
    Work(
        "Extraction under a JSON schema",
        "ngram",
        _RECORDS,
        {"guided_decoding": GuidedDecodingParams(json=_ORDER), "max_tokens": 96},
    ),
    Work("Nothing accepted", "ngram", _CHATS[:1], _NOISE),
    Work("16 sequences", "ngram", _CROWD, {"max_tokens": 24}, is_batch=True),
    Work("One greedy chat, both models in `w4a8`", "draft_model", _CHATS, quantization="w4a8"),
)


class _Run:
    """One engine's way through some requests, timed from when they all have their first token."""

    def __init__(self, llm: LLM, prompts: tuple[str, ...], params: SamplingParams) -> None:
        self.engine, self.seconds, self.num_tokens = llm.engine, 0.0, 0
        self.results: dict[str, RequestOutput] = {}
        for number, prompt in enumerate(prompts):
            text = self.engine.tokenizer.render_chat(
                [{"role": "user", "content": prompt}],
                add_generation_prompt=True,
                continue_final_message=False,
                options={},
            )
            request = self.engine.prepare(
                text, params, request_id=str(number), add_special_tokens=False
            )
            request.wait()
            self.engine.add(request)
        while len(self.results) < len(prompts):
            self._step()
        self.seconds = 0.0

    def _step(self) -> None:
        start = time.perf_counter()
        deltas = self.engine.step()
        self.seconds += time.perf_counter() - start
        for delta in deltas:
            self.num_tokens += len(delta.outputs[0].token_ids)
            if (result := self.results.setdefault(delta.request_id, delta)) is not delta:
                result.add(delta)

    def advance_to(self, num_tokens: int) -> None:
        """Step until it has so many tokens, or has ended."""
        while self.num_tokens < num_tokens and self.engine.has_unfinished_requests():
            self._step()


def _measure(work: Work, plain: LLM, drafting: LLM, seed: int) -> tuple[float, int, int]:
    """The engines take turns every few tokens, so that the machine's noise falls on both."""
    usual: dict[str, Any] = {"max_tokens": 64, "temperature": 0, "seed": seed}
    params = SamplingParams(**usual | work.params)
    seconds, drafted, accepted = [0.0, 0.0], 0, 0
    for prompts in [work.prompts] if work.is_batch else [(one,) for one in work.prompts]:
        runs = [_Run(llm, prompts, params) for llm in (plain, drafting)]
        while any(run.engine.has_unfinished_requests() for run in runs):
            goal = min(run.num_tokens for run in runs) + max(8, len(prompts))
            for run in runs:
                run.advance_to(goal)
        for id_, result in runs[1].results.items():
            assert result.outputs == runs[0].results[id_].outputs, "speculation changed a reply"
            drafted += result.num_drafted_tokens
            accepted += result.num_accepted_tokens
        seconds = [total + run.seconds for total, run in zip(seconds, runs, strict=True)]
    return seconds[0] / seconds[1], drafted, accepted


def _start(quantization: Any, method: str | None) -> LLM:
    config = method and _CONFIGS[method]
    if method == "draft_model":
        config = _CONFIGS[method] | {"quantization": quantization}
    # With overlap, one engine's last step would run on during the other's turn.
    return LLM(
        MODEL,
        backend="cpu",
        num_blocks=256,
        async_scheduling=False,
        quantization=quantization,
        speculative_config=config,
    )


def main(
    rounds: Annotated[int, typer.Option(min=1, help="Rounds of each workload.")] = 3,
    only: Annotated[str, typer.Option(help="Only the workloads whose names hold this.")] = "",
    output: Annotated[Path | None, typer.Option(help="Save the results as JSON.")] = None,
) -> None:
    """Measure each workload's speed with speculation, as a multiple of its speed without."""
    rows = []
    engines: dict[tuple[str | None, str | None], LLM] = {}
    for work in [work for work in WORKLOADS if only in work.name]:
        needed = [(work.quantization, None), (work.quantization, work.method)]
        for key in engines.keys() - needed:
            engines.pop(key).close()
        engines |= {key: _start(*key) for key in needed if key not in engines}
        plain, drafting = (engines[key] for key in needed)
        found = [_measure(work, plain, drafting, seed) for seed in range(rounds)]
        ratios, drafted, accepted = zip(*found, strict=True)
        rows.append(
            {
                "work": work.name,
                "method": work.method,
                "ratio": round(statistics.median(ratios), 2),
                "drafted": sum(drafted),
                "accepted": sum(accepted),
            }
        )
        print(rows[-1], flush=True)
    if output:
        results = {"model": MODEL, "processor": processor_name(), "rounds": rounds, "rows": rows}
        output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    typer.run(main)
