"""Throughput inside vLLM, as a share of our own engine's: `python -m benchmarks.in_vllm`.

It needs vLLM beside the project, as `.ci/check-vllm --keep FOLDER` installs it. Both engines stay
loaded and take turns. vLLM's engine has a process of its own, as it does by default.
"""

from __future__ import annotations

import argparse
import os
import random
import statistics
import time
from typing import Any

from benchmarks.memory import MODEL
from fd_backends import LLM, SamplingParams


def _run(llm: Any, params: Any, prompts: list[list[int]]) -> tuple[float, list[list[int]]]:
    """New tokens per second, prefill included, and the tokens."""
    start = time.perf_counter()
    results = llm.generate([{"prompt_token_ids": one} for one in prompts], params, use_tqdm=False)
    seconds = time.perf_counter() - start
    tokens = [list(result.outputs[0].token_ids) for result in results]
    return sum(map(len, tokens)) / seconds, tokens


def main() -> None:
    """Print each round's two speeds, and the median of their ratios."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--sequences", type=int, default=16)
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    os.environ.update(FD_BACKEND=args.backend, VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    import vllm

    sizes = {"max_model_len": 1024, "max_num_seqs": args.sequences}
    asked: dict[str, Any] = {"temperature": 0, "max_tokens": args.new_tokens, "ignore_eos": True}
    theirs, draw, ratios = vllm.LLM(args.model, **sizes), random.Random(0), []
    with LLM(args.model, backend=args.backend, plugins=None, **sizes) as ours:
        for number in range(args.rounds + 1):  # The first warms both up.
            prompts = [
                draw.choices(range(100, 250), k=args.prompt_tokens) for _ in range(args.sequences)
            ]
            own, expected = _run(ours, SamplingParams(**asked), prompts)
            hosted, tokens = _run(theirs, vllm.SamplingParams(**asked), prompts)
            if number:
                ratios.append(hosted / own)
                same = "the same" if tokens == expected else "other"
                print(f"ours {own:.1f} tokens/s, in vLLM {hosted:.1f}, with {same} tokens")
    print(f"In vLLM: {statistics.median(ratios):.1%} of our engine's throughput")


if __name__ == "__main__":
    main()
