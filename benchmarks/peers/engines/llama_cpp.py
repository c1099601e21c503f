"""llama.cpp, through its C API, so that none of the Python wrapper's time counts against it."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Final, NamedTuple

import numpy as np

from benchmarks.peers.engines.base import Engine, Logits

_BATCH: Final = 512  # llama.cpp's default for the rows of one step.


class _Row(NamedTuple):
    """One token of a batch."""

    token: int
    position: int
    sequence: int
    needs_logits: bool


class LlamaCpp(Engine):
    """A GGUF file, with a new context for each set of sequences."""

    def __init__(self, path: Path, threads: int, flash_attention: bool = False) -> None:
        import llama_cpp as api

        self._api, self._quiet = api, api.llama_log_callback(lambda *_: None)
        api.llama_log_set(self._quiet, None)
        api.llama_backend_init()
        self._model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        if not self._model:
            raise RuntimeError(f"llama.cpp could not load {path}")
        self._vocab_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model))
        self._params = params = api.llama_context_default_params()
        params.n_threads = params.n_threads_batch = threads
        params.flash_attn_type = int(flash_attention)
        self._batch = api.llama_batch_init(_BATCH, 0, 1)
        self._context: Any = None
        self._tokens: list[int] = []
        self._position = 0

    def reset(self, sequences: int, length: int) -> None:
        if self._context:
            self._api.llama_free(self._context)
        self._params.n_seq_max, self._params.n_ctx = sequences, sequences * length
        self._context = self._api.llama_init_from_model(self._model, self._params)
        if not self._context:
            raise RuntimeError("llama.cpp could not make a context with this setting")

    def _forward(self, rows: list[_Row]) -> Logits:
        """Run some rows, and return the logits of those that need them."""
        batch, parts = self._batch, []
        for first in range(0, len(rows), _BATCH):
            batch.n_tokens = len(step := rows[first : first + _BATCH])
            for i, row in enumerate(step):
                batch.token[i], batch.pos[i], batch.seq_id[i][0], batch.logits[i] = row
                batch.n_seq_id[i] = 1
            if status := self._api.llama_decode(self._context, batch):
                raise RuntimeError(f"llama_decode returned {status}")
            if count := sum(row.needs_logits for row in step):
                logits = self._api.llama_get_logits(self._context)
                parts.append(np.ctypeslib.as_array(logits, (count, self._vocab_size)).copy())
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def prefill(self, prompts: list[list[int]]) -> list[int]:
        self._position = len(prompts[0])
        rows = [
            _Row(token, position, sequence, position == self._position - 1)
            for sequence, prompt in enumerate(prompts)
            for position, token in enumerate(prompt)
        ]
        self._tokens = self._forward(rows).argmax(axis=1).tolist()
        return [*self._tokens]

    def decode(self, steps: int) -> None:
        for _ in range(steps):
            rows = [_Row(token, self._position, s, True) for s, token in enumerate(self._tokens)]
            self._tokens = self._forward(rows).argmax(axis=1).tolist()
            self._position += 1

    def weight_bytes(self) -> int:
        return int(self._api.llama_model_size(self._model))

    def logits(self, tokens: list[int], every: int) -> Logits:
        self.reset(1, len(tokens))
        return self._forward([_Row(one, at, 0, at % every == 0) for at, one in enumerate(tokens)])
