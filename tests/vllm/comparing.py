"""Giving the same requests to vLLM and to our engine, whose results must be the same bits."""

import random

import vllm

from fd_backends import SamplingParams


def prompts(count, seed=0):
    """Of many lengths. Half share a prefix, and all repeat themselves, as drafts need."""
    draw = random.Random(seed)
    shared = draw.choices(range(20, 250), k=35)
    own = [draw.choices(range(20, 250), k=draw.randint(1, 9)) * 3 for _ in range(count)]
    return [(shared if number % 2 else []) + one for number, one in enumerate(own)]


def _scores(entries):
    return entries and [
        one and {token: (score.logprob, score.rank) for token, score in one.items()}
        for one in entries
    ]


def run(llm, ids, settings):
    """Each request's tokens, finish reason, logprobs, prompt logprobs and sampling mask."""
    kind = vllm.SamplingParams if isinstance(llm, vllm.LLM) else SamplingParams
    settings = [settings] * len(ids) if isinstance(settings, dict) else settings
    results = llm.generate(
        [{"prompt_token_ids": one} for one in ids],
        [kind(**{"max_tokens": 24, "seed": 5, "logprobs": 2} | one) for one in settings],
        use_tqdm=False,
    )
    return [
        (
            list(output.token_ids),
            output.finish_reason,
            _scores(output.logprobs),
            _scores(result.prompt_logprobs),
            output.sampling_mask and output.sampling_mask.token_ids,
        )
        for result in results
        for output in result.outputs
    ]


class Counts:
    """What vLLM's own metrics count from now on, as `counts["num_preemptions"]`."""

    def __init__(self, llm):
        self._llm = llm
        self._before = self._read()

    def _read(self):
        return {one.name: getattr(one, "value", 0) for one in self._llm.get_metrics()}

    def __getitem__(self, name):
        return self._read()[f"vllm:{name}"] - self._before.get(f"vllm:{name}", 0)
