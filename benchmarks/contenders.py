"""The engines under test. Each has a process of its own, and sleeps while another is measured."""

from __future__ import annotations

import ctypes
import multiprocessing
import random
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from benchmarks.memory import peak_bytes
from fd_backends.contract import Floats


@dataclass(frozen=True, slots=True)
class Work:
    """One workload that every engine is timed on."""

    name: str
    prompt: int
    sequences: int = 1
    new_tokens: int = 0
    """0 measures the prompt instead."""
    scored: bool = False
    reuses_prompts: bool = False
    """Whether every round decodes after the same prompts, which are then prefilled only once."""


class Engine(Protocol):
    """What the benchmark needs of each engine that it compares."""

    def rate(self, work: Work) -> float:
        """Run a workload, and return its tokens per second."""

    def next_token(self, prompt: list[int]) -> int:
        """Return the greedy token after a prompt, to show that all engines run the same model."""


class Ours:
    """Runs the workloads on this project's `cpu` backend."""

    def __init__(
        self, folder: Path, quantization: Any = None, num_blocks: int | None = None, **options: Any
    ) -> None:
        from fd_backends import LLM

        self._llm = LLM(
            folder, backend="cpu", quantization=quantization, num_blocks=num_blocks, **options
        )

    def weight_bytes(self) -> int:
        """Return the memory that the weights take."""
        runner: Any = self._llm.engine.runner
        return int(runner.weight_bytes)

    def logits(self, tokens: list[int]) -> Floats:
        """Return the logits after each token. It overwrites the cache, so it must come last."""
        from fd_backends.contract import BatchLayout, LogitEdits, StepBatch

        rows, runner = np.arange(len(tokens), dtype=np.int32), self._llm.engine.runner
        layout = BatchLayout(
            positions=rows,
            slot_mapping=rows,
            query_starts=np.array([0, len(rows)], np.int32),
            seq_lens=np.array([len(rows)], np.int32),
            block_tables=rows[None, : -(-len(rows) // (self._llm.engine.options.block_size or 1))],
        )
        batch = StepBatch(token_ids=np.array(tokens, np.int32), layout=layout, sample_rows=rows)
        return runner.read_logits(runner.forward(batch), LogitEdits(), rows)

    def rate(self, work: Work) -> float:
        """Run a workload, and return its tokens per second."""
        from fd_backends.cli.workloads import decode_rate, prefill_rate

        if work.new_tokens:
            prompts = _prompts(work, self._llm.engine.vocab_size)
            return decode_rate(
                self._llm, work.sequences, work.prompt, work.new_tokens, prompts=prompts
            )
        return prefill_rate(self._llm, work.prompt, scored=work.scored)

    def next_token(self, prompt: list[int]) -> int:
        """Return the greedy token after a prompt."""
        from fd_backends import SamplingParams

        return (
            self._llm.generate([prompt], SamplingParams(max_tokens=1, temperature=0))[0]
            .outputs[0]
            .token_ids[0]
        )


class LlamaCpp:
    """Runs the workloads on llama.cpp.

    It uses the C API, so that none of the Python wrapper's time counts against llama.cpp.
    """

    def __init__(self, path: Path, flash_attention: bool, threads: int) -> None:
        import llama_cpp

        self._api = api = llama_cpp
        self._quiet = api.llama_log_callback(lambda *_: None)
        api.llama_log_set(self._quiet, None)
        api.llama_backend_init()
        self._model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        self._vocab_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model))
        self._flash_attention, self._threads = flash_attention, threads
        self._batch = api.llama_batch_init(512, 0, 1)
        self._prefilled: dict[Work, tuple[Any, list[int], Callable[[], object]]] = {}

    def weight_bytes(self) -> int:
        """Return the memory that the weights take."""
        return int(self._api.llama_model_size(self._model))

    def logits(self, tokens: list[int]) -> Floats:
        """Return the logits after each token."""
        context = self._context(1, len(tokens))
        self._decode(context, [(token, at, 0, True) for at, token in enumerate(tokens)])
        shape = len(tokens), self._vocab_size
        logits = np.ctypeslib.as_array(self._api.llama_get_logits(context), shape).copy()
        self._api.llama_free(context)
        return logits

    def sampled_logits(self, tokens: list[int], every: int) -> Floats:
        """Return the logits after every so many tokens of a long text, from the first on."""
        context, parts = self._context(1, len(tokens)), []
        rows = [(token, at, 0, at % every == 0) for at, token in enumerate(tokens)]
        for first in range(0, len(rows), 512):
            self._decode(context, batch := rows[first : first + 512])
            shape = sum(wanted for *_, wanted in batch), self._vocab_size
            parts.append(np.ctypeslib.as_array(self._api.llama_get_logits(context), shape).copy())
        self._api.llama_free(context)
        return np.concatenate(parts)

    def _context(self, sequences: int, length: int) -> Any:
        params = self._api.llama_context_default_params()
        params.n_seq_max, params.n_ctx = sequences, sequences * (length + 1)
        params.n_threads = params.n_threads_batch = self._threads
        params.flash_attn_type = int(self._flash_attention)
        return self._api.llama_init_from_model(self._model, params)

    def _decode(self, context: Any, rows: list[tuple[int, int, int, bool]]) -> list[int]:
        """Each row is (token, position, sequence, whether to draw)."""
        batch = self._batch
        batch.n_tokens = len(rows)
        for i, (token, position, sequence, draws) in enumerate(rows):
            batch.token[i], batch.pos[i], batch.logits[i] = token, position, draws
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
        if status := self._api.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        logits = (
            self._api.llama_get_logits_ith(context, i) for i, row in enumerate(rows) if row[3]
        )
        return [int(np.ctypeslib.as_array(row, (self._vocab_size,)).argmax()) for row in logits]

    def _prefill(self, context: Any, prompt: list[int], sequence: int) -> int:
        rows = [(token, at, sequence, at == len(prompt) - 1) for at, token in enumerate(prompt)]
        return [self._decode(context, rows[at : at + 512]) for at in range(0, len(rows), 512)][-1][
            0
        ]

    def _rewinder(self, context: Any, length: int) -> Callable[[], object]:
        """Return what takes a context back to the present, when its sequences have this length."""
        api = self._api
        if not api.llama_model_is_hybrid(self._model):
            return partial(api.llama_memory_seq_rm, api.llama_get_memory(context), -1, length, -1)
        saved = (ctypes.c_uint8 * api.llama_state_get_size(context))()  # A state cannot be cut.
        size = api.llama_state_get_data(context, saved, len(saved))
        return partial(api.llama_state_set_data, context, saved, size)

    def rate(self, work: Work) -> float:
        """Run a workload, and return its tokens per second."""
        if work in self._prefilled:
            context, tokens, rewind = self._prefilled[work]
            if not rewind():
                raise RuntimeError("llama.cpp could not go back to the end of the prompts")
        else:
            context = self._context(work.sequences, work.prompt + work.new_tokens)
            start, prompts = time.perf_counter(), _prompts(work, self._vocab_size)
            tokens = [self._prefill(context, prompt, s) for s, prompt in enumerate(prompts)]
            if work.reuses_prompts:
                self._prefilled[work] = context, tokens, self._rewinder(context, work.prompt)
        count = work.prompt
        if work.new_tokens:
            start, count = time.perf_counter(), work.sequences * work.new_tokens
            for position in range(work.prompt, work.prompt + work.new_tokens):
                tokens = self._decode(
                    context, [(token, position, s, True) for s, token in enumerate(tokens)]
                )
        seconds = time.perf_counter() - start
        if not work.reuses_prompts:
            self._api.llama_free(context)
        return count / seconds

    def next_token(self, prompt: list[int]) -> int:
        """Return the greedy token after a prompt."""
        context = self._context(1, len(prompt))
        token = self._prefill(context, prompt, 0)
        self._api.llama_free(context)
        return token


class Transformers:
    """Runs the workloads on transformers, in a bare loop, which is faster than `generate`."""

    def __init__(self, folder: Path, dtype: str, threads: int) -> None:
        import torch
        import transformers

        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        transformers.logging.disable_progress_bar()
        self._torch = torch
        self._model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)

    def rate(self, work: Work) -> float:
        """Run a workload, and return its tokens per second."""
        ids = self._torch.tensor(_prompts(work, self._model.config.vocab_size))
        start = time.perf_counter()
        if work.scored:
            logits = self._model(ids, use_cache=False).logits[0, :-1].float()
            logits.log_softmax(-1).gather(1, ids[0, 1:, None]).tolist()
            return work.prompt / (time.perf_counter() - start)
        out = self._model(ids, logits_to_keep=1)
        if not work.new_tokens:
            return work.prompt / (time.perf_counter() - start)
        start = time.perf_counter()
        for _ in range(work.new_tokens):
            out = self._model(out.logits.argmax(-1), past_key_values=out.past_key_values)
        return work.sequences * work.new_tokens / (time.perf_counter() - start)

    def next_token(self, prompt: list[int]) -> int:
        """Return the greedy token after a prompt."""
        return int(self._model(self._torch.tensor([prompt])).logits[0, -1].argmax())


def _prompts(work: Work, vocab_size: int) -> list[list[int]]:
    seeded = random.Random(work.name if work.reuses_prompts else None)
    return [seeded.choices(range(vocab_size), k=work.prompt) for _ in range(work.sequences)]


_engine: Engine  # The one that this process hosts.


def _host(make: Callable[..., Engine], *arguments: Any) -> float:
    global _engine
    start = time.perf_counter()
    _engine = make(*arguments)
    return time.perf_counter() - start


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_engine, method)(*arguments)


class Contender:
    """Hosts one engine in a process of its own, and passes calls on to it."""

    def __init__(
        self, peer: str, setting: str, make: Callable[..., Engine], *arguments: Any
    ) -> None:
        self.peer, self.setting = peer, setting
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.load_seconds = self._process.submit(_host, make, *arguments).result()
        """How long the engine took to import its libraries and load its model."""

    def rate(self, work: Work) -> float:
        """Run a workload, and return its tokens per second."""
        time.sleep(0.2)  # The last contender's threads spin for a while before they sleep.
        return float(self._process.submit(_call, "rate", work).result())

    def next_token(self, prompt: list[int]) -> int:
        """Return the greedy token after a prompt."""
        return int(self._process.submit(_call, "next_token", prompt).result())

    def peak_bytes(self) -> int:
        """Return the most memory that the engine's process has held."""
        return self._process.submit(peak_bytes).result()

    def weight_bytes(self) -> int:
        """Return the memory that the engine's weights take."""
        return int(self._process.submit(_call, "weight_bytes").result())

    def logits(self, tokens: list[int]) -> Floats:
        """Return the logits after each token."""
        return np.asarray(self._process.submit(_call, "logits", tokens).result())

    def close(self) -> None:
        """End the engine's process."""
        self._process.shutdown()
