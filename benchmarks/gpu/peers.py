"""transformers' and vLLM's figures on the same work."""

from __future__ import annotations

import gc
import logging
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final

import torch

from benchmarks.gpu import workloads
from benchmarks.gpu.results import Results
from benchmarks.gpu.workloads import Workload

# Without FlashAttention, continuous batching masks one matrix of every query by every key, and a
# smaller batch is then faster. The whole workload would take minutes.
_BATCH_SETTINGS: Final = ((64, False), (32, False), (256, False), (32, True))
_FLASH_BATCH_SETTINGS: Final = ((256, True), (256, False), (64, True))
_BATCH_SECONDS: Final = 5

Generate = Callable[[list[int], int], object]
GenerateBatch = Callable[[list[tuple[list[int], int]], float], object]


def _seconds(work: Workload, generate: Generate, prompt_length: int, new_tokens: int) -> float:
    times, ids = [], range(min(10_000, work.large["vocab_size"]))
    for _ in range(1 + work.rounds):
        prompt, start = random.choices(ids, k=prompt_length), time.perf_counter()
        generate(prompt, new_tokens)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def _decode_rate(work: Workload, generate: Generate) -> float:
    whole = _seconds(work, generate, work.context, work.new_tokens + 1)
    return work.new_tokens / (whole - _seconds(work, generate, work.context, 1))


def _prefill_rate(work: Workload, generate: Generate) -> float:
    return work.prefill / _seconds(work, generate, work.prefill, 1)


def _load(work: Workload, config: dict[str, Any]) -> Any:
    import transformers

    with torch.device(work.device):
        made = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config), attn_implementation="sdpa"
        )
    made.generation_config.eos_token_id = None
    return made.to(torch.bfloat16).eval()


def _continuous_batching(work: Workload, model: Any, batch_size: int, graphs: bool) -> float:
    """The clock starts when a full batch decodes, so the figure flatters it: no first prefill."""
    import transformers

    sampling = transformers.GenerationConfig(
        do_sample=True, temperature=workloads.TEMPERATURE, top_k=0, eos_token_id=-1
    )
    batching = transformers.ContinuousBatchingConfig(
        max_requests_per_batch=batch_size,
        max_batch_tokens=2048,
        num_blocks=min(1400, 12 * batch_size),
        use_cuda_graph=graphs,
    )
    logging.getLogger("ContinuousBatchingLogger").setLevel(logging.ERROR)  # Each cancel warns.
    with model.continuous_batching_context_manager(
        sampling, timeout=1, continuous_batching_config=batching
    ) as manager:
        lengths: dict[str, int] = {}
        wanted = {
            manager.add_request(prompt, max_new_tokens=length, streaming=True): length
            for prompt, length in work.batch_requests(0)
        }

        def follow(done: Callable[[], bool]) -> tuple[float, int]:
            while not done() and lengths != wanted:
                if result := manager.get_result(timeout=0.1):
                    lengths[result.request_id] = len(result.generated_tokens)
                if (result and result.error) or not manager.is_running():
                    raise RuntimeError(result and result.error)
            return time.perf_counter(), sum(lengths.values())

        start, before = follow(lambda: len(lengths) >= batch_size)
        end, after = follow(lambda: time.perf_counter() > start + _BATCH_SECONDS)
        for request in wanted:
            manager.cancel_request(request)
    return (after - before) / (end - start)


def transformers_figures(work: Workload, scratch: Path, results: Results) -> None:
    """Measure transformers on the batch, the prefill and the decode.

    The batch comes first, because compiling the large model's decode step takes minutes.
    """
    import transformers

    results.add("transformers", transformers.__version__)
    _transformers_batch(work, results)
    _release_memory()
    model = _load(work, work.large)

    def generate(prompt: list[int], new_tokens: int) -> object:
        static = {"cache_implementation": "static"} if new_tokens > 1 else {}  # It also compiles.
        ids = torch.tensor([prompt], device=work.device)
        return model.generate(ids, max_new_tokens=new_tokens, do_sample=False, **static).tolist()

    results.add("transformers_prefill", _prefill_rate(work, generate))
    generate([0] * work.context, work.new_tokens + 1)  # The second call records its CUDA graph.
    results.add("transformers_decode", _decode_rate(work, generate))


def _release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _transformers_batch(work: Workload, results: Results) -> None:
    from transformers.utils.import_utils import is_flash_attn_2_available, is_flash_attn_3_available

    model, rates = _load(work, work.small), {}
    flash = is_flash_attn_2_available() or is_flash_attn_3_available()
    results.add("transformers_has_flash_attention", flash)
    settings = _FLASH_BATCH_SETTINGS if flash else _BATCH_SETTINGS
    for size, graphs in [(work.requests, False)] if work.emulated else settings:
        _release_memory()
        rates[f"{size}{' with graphs' * graphs}"] = _continuous_batching(work, model, size, graphs)
        results.add("transformers_batch", max(rates.values()))
        results.add("transformers_batch_by_size", rates)


def _start_vllm(work: Workload, folder: Path, results: Results) -> GenerateBatch:
    import vllm

    results.add("vllm", vllm.__version__)
    llm = vllm.LLM(
        str(folder), load_format="dummy", skip_tokenizer_init=True, max_model_len=2 * work.prefill
    )

    def run(requests: list[tuple[list[int], int]], temperature: float) -> object:
        params = [
            vllm.SamplingParams(max_tokens=length, temperature=temperature, ignore_eos=True)
            for _, length in requests
        ]
        prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
        return llm.generate(prompts, params, use_tqdm=False)

    return run


def vllm_one_sequence(work: Workload, scratch: Path, results: Results) -> None:
    """Measure vLLM's decode and prefill of one sequence of the large model."""
    run = _start_vllm(work, workloads.write_model(scratch, work.large), results)

    def generate(prompt: list[int], new_tokens: int) -> object:
        return run([(prompt, new_tokens)], 0)

    results.add("vllm_decode", _decode_rate(work, generate))
    results.add("vllm_prefill", _prefill_rate(work, generate))


def vllm_batch(work: Workload, scratch: Path, results: Results) -> None:
    """Measure vLLM on the batch of the small model."""
    run = _start_vllm(work, workloads.write_model(scratch, work.small), results)
    run([(prompt, 16) for prompt, _ in work.batch_requests(1)], workloads.TEMPERATURE)
    requests, start = work.batch_requests(0), time.perf_counter()
    run(requests, workloads.TEMPERATURE)
    results.add("vllm_batch", sum(length for _, length in requests) / (time.perf_counter() - start))
