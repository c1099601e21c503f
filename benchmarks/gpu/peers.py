"""transformers' and vLLM's figures on the same work."""

from __future__ import annotations

import gc
import logging
import random
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final

import torch

from benchmarks.gpu import workloads
from benchmarks.gpu.workloads import CONTEXT, LLAMA_8B, NEW_TOKENS, PREFILL, QWEN_06B, report

# Without FlashAttention, continuous batching masks one matrix of every query by every key, and a
# smaller batch is then faster. The whole workload would take minutes.
_BATCH_SETTINGS: Final = ((64, False), (32, False), (256, False), (32, True))
_FLASH_BATCH_SETTINGS: Final = ((256, True), (256, False), (64, True))
_BATCH_SECONDS: Final = 5

Generate = Callable[[list[int], int], object]


def _seconds(generate: Generate, prompt_length: int, new_tokens: int) -> float:
    times = []
    for _ in range(4):
        prompt, start = random.choices(range(10_000), k=prompt_length), time.perf_counter()
        generate(prompt, new_tokens)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def _decode_rate(generate: Generate) -> float:
    whole = _seconds(generate, CONTEXT, NEW_TOKENS + 1)
    return NEW_TOKENS / (whole - _seconds(generate, CONTEXT, 1))


def _load(config: dict[str, Any]) -> Any:
    import transformers

    with torch.device("cuda"):
        made = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config), attn_implementation="sdpa"
        )
    made.generation_config.eos_token_id = None
    return made.to(torch.bfloat16).eval()


def _continuous_batching(model: Any, batch_size: int, graphs: bool) -> float:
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
            for prompt, length in workloads.batch_requests(0)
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


def transformers_figures() -> None:
    """It compiles, says so, and measures once a line of input says that the machine is quiet."""
    import transformers
    from transformers.utils.import_utils import is_flash_attn_2_available, is_flash_attn_3_available

    model = _load(LLAMA_8B)

    def generate(prompt: list[int], new_tokens: int) -> object:
        static = {"cache_implementation": "static"} if new_tokens > 1 else {}  # It also compiles.
        ids = torch.tensor([prompt], device="cuda")
        return model.generate(ids, max_new_tokens=new_tokens, do_sample=False, **static).tolist()

    for _ in range(2):
        generate([0] * CONTEXT, NEW_TOKENS + 1)
    report("transformers", transformers.__version__)
    input()
    report("transformers_decode", _decode_rate(generate))
    report("transformers_prefill", PREFILL / _seconds(generate, PREFILL, 1))
    model, rates = _load(QWEN_06B), {}
    flash = is_flash_attn_2_available() or is_flash_attn_3_available()
    report("transformers_has_flash_attention", flash)
    for size, graphs in _FLASH_BATCH_SETTINGS if flash else _BATCH_SETTINGS:
        gc.collect()
        torch.cuda.empty_cache()
        rates[f"{size}{' with graphs' * graphs}"] = _continuous_batching(model, size, graphs)
        report("transformers_batch", max(rates.values()))
        report("transformers_batch_by_size", rates)


def vllm_figures(folder: Path, config: dict[str, Any]) -> None:
    import vllm

    llm = vllm.LLM(
        str(workloads.write_model(folder, config)),
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=2 * PREFILL,
    )

    def run(requests: list[tuple[list[int], int]], temperature: float = 0) -> object:
        params = [
            vllm.SamplingParams(max_tokens=length, temperature=temperature, ignore_eos=True)
            for _, length in requests
        ]
        prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
        return llm.generate(prompts, params, use_tqdm=False)

    report("vllm", vllm.__version__)
    if config is LLAMA_8B:
        report("vllm_decode", _decode_rate(lambda *request: run([request])))
        report("vllm_prefill", PREFILL / _seconds(lambda *request: run([request]), PREFILL, 1))
        return
    run([(prompt, 16) for prompt, _ in workloads.batch_requests(1)], workloads.TEMPERATURE)
    requests, start = workloads.batch_requests(0), time.perf_counter()
    run(requests, workloads.TEMPERATURE)
    report("vllm_batch", sum(length for _, length in requests) / (time.perf_counter() - start))


if __name__ == "__main__":
    if sys.argv[1] == "transformers":
        transformers_figures()
    else:
        vllm_figures(Path(sys.argv[2]), LLAMA_8B if sys.argv[1] == "vllm-large" else QWEN_06B)
