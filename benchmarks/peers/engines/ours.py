"""This project's `cpu` backend, through the public API."""

from __future__ import annotations

from collections.abc import Generator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers.engines.base import CACHE_TOKENS, MAX_SEQUENCES, Engine, Logits

_BLOCK_SIZE = 16


class Ours(Engine):
    """An `LLM`, which steps only while its stream is read."""

    def __init__(self, path: Path, threads: int, **options: Any) -> None:
        from fd_backends import LLM

        sizes: dict[str, Any] = {
            "num_blocks": CACHE_TOKENS // _BLOCK_SIZE,
            "max_num_seqs": MAX_SEQUENCES,
        }
        self._llm = LLM(path, backend="cpu", num_threads=threads, **sizes | options)
        self._stream: Generator[Any, None, None] | None = None
        self._sequences = self._length = 0

    def reset(self, sequences: int, length: int) -> None:
        if self._stream:
            self._stream.close()
        self._llm.reset_prefix_cache()  # It waits for any step in flight.
        self._sequences, self._length = sequences, length

    def _next_token(self) -> tuple[str, int]:
        assert self._stream
        delta = next(self._stream)
        if error := delta.outputs[0].error:
            raise RuntimeError(error)
        [token] = delta.outputs[0].token_ids
        return delta.request_id, token

    def prefill(self, prompts: list[list[int]]) -> list[int]:
        from fd_backends import SamplingParams

        room = self._length - len(prompts[0])
        params = SamplingParams(max_tokens=room, temperature=0, ignore_eos=True)
        self._stream = self._llm.stream(prompts, params)
        first: dict[str, int] = {}
        while len(first) < len(prompts):
            first.setdefault(*self._next_token())
        return [*first.values()]

    def decode(self, steps: int) -> None:
        for _ in range(steps * self._sequences):
            self._next_token()

    def close(self) -> None:
        if self._stream:
            self._stream.close()
        self._llm.close()

    def weight_bytes(self) -> int:
        runner: Any = self._llm.engine.runner
        return int(runner.weight_bytes)

    def logits(self, tokens: list[int], every: int) -> Logits:
        """It runs one step of the runner, which overwrites the cache, so nothing may follow it."""
        from fd_backends.contract import BatchLayout, LogitEdits, StepBatch

        rows, runner = np.arange(len(tokens), dtype=np.int32), self._llm.engine.runner
        layout = BatchLayout(
            positions=rows,
            slot_mapping=rows,
            query_starts=np.array([0, len(rows)], np.int32),
            seq_lens=np.array([len(rows)], np.int32),
            block_tables=rows[None, : -(-len(rows) // _BLOCK_SIZE)],
        )
        sampled = rows[::every].copy()
        batch = StepBatch(token_ids=np.array(tokens, np.int32), layout=layout, sample_rows=sampled)
        return runner.read_logits(runner.forward(batch), LogitEdits(), rows[: len(sampled)])

    def score(self, prompt: list[int]) -> None:
        from fd_backends import SamplingParams

        params = SamplingParams(max_tokens=0, prompt_logprobs=0)
        if error := self._llm.generate([prompt], params, use_tqdm=False)[0].outputs[0].error:
            raise RuntimeError(error)
