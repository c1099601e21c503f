"""OpenVINO GenAI's continuous batching, which its `LLMPipeline` also uses on a CPU."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any, Final

import numpy as np

from benchmarks.peers.engines.base import CACHE_TOKENS, MAX_SEQUENCES, Engine, Logits

_BLOCK_SIZE: Final = 32  # On a CPU.


class OpenVino(Engine):
    """An exported model. `properties` are those of OpenVINO's CPU plugin."""

    def __init__(
        self, path: Path, threads: int, batched_tokens: int = 256, **properties: str
    ) -> None:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # Its import then fails.
        import openvino
        import openvino_genai

        self._openvino, self._genai = openvino, openvino_genai
        self._path, self._properties = path, {"INFERENCE_NUM_THREADS": threads, **properties}
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.max_num_batched_tokens, scheduler.max_num_seqs = batched_tokens, MAX_SEQUENCES
        scheduler.num_kv_blocks = CACHE_TOKENS // _BLOCK_SIZE
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(
            path, scheduler, "CPU", self._properties
        )
        self._handles: list[Any] = []
        self._length = 0
        self._stateful: Any = None

    def reset(self, sequences: int, length: int) -> None:
        for handle in self._handles:
            handle.cancel()
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
        self._length = length

    def prefill(self, prompts: list[list[int]]) -> list[int]:
        room = self._length - len(prompts[0])
        config = self._genai.GenerationConfig(max_new_tokens=room, ignore_eos=True)
        self._handles = [
            self._pipeline.add_request(number, self._openvino.Tensor(np.array([prompt])), config)
            for number, prompt in enumerate(prompts)
        ]
        first: dict[int, int] = {}
        while len(first) < len(prompts):
            first = self._step() | first
        return [*first.values()]

    def _step(self) -> dict[int, int]:
        """Run a step, and return the new token of each sequence that has got one."""
        if not self._pipeline.has_non_finished_requests():
            raise RuntimeError("OpenVINO has dropped the requests")
        self._pipeline.step()
        ready = ((number, one) for number, one in enumerate(self._handles) if one.can_read())
        outputs = ((number, output) for number, one in ready for output in one.read().values())
        return {number: ids[0] for number, output in outputs if (ids := output.generated_ids)}

    def decode(self, steps: int) -> None:
        for _ in range(steps):
            if len(self._step()) < len(self._handles):
                raise RuntimeError("OpenVINO did not decode every sequence in a step")

    def close(self) -> None:
        self.reset(0, 0)  # It reports the blocks of unfinished requests as leaked.

    def weight_bytes(self) -> int:
        return (self._path / "openvino_model.bin").stat().st_size

    def logits(self, tokens: list[int], every: int) -> Logits:
        """The pipeline returns none, so the same model runs by itself, with the same properties."""
        if self._stateful is None:
            model = self._path / "openvino_model.xml"
            self._stateful = self._openvino.Core().compile_model(model, "CPU", self._properties)
        ids = np.array([tokens])
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "position_ids": np.arange(len(tokens))[None],
            "beam_idx": np.zeros(1, np.int32),
        }
        return np.array(self._stateful.create_infer_request().infer(inputs)["logits"][0, ::every])
