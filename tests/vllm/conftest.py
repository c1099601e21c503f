"""These tests run the real vLLM, in the environment that .ci/check-vllm makes."""

import contextlib
import importlib.util
import os
from pathlib import Path

import pytest

if importlib.util.find_spec("vllm"):
    os.environ |= {
        "FD_BACKEND": "cpu",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
    }
else:
    collect_ignore = [path.name for path in Path(__file__).parent.glob("test_*.py")]


@pytest.fixture
def make_vllm(model):
    """Starts `vllm.LLM` in this process, by default with small steps and a small cache."""
    import vllm

    small = {
        "tokenizer": str(model.folder),  # vLLM would read it as each family's own class.
        "max_model_len": 128,
        "max_num_batched_tokens": 24,
        "max_num_seqs": 8,
        "block_size": 8,
        "num_gpu_blocks_override": 24,
        "max_logprobs": -1,
        "generation_config": "vllm",
        "disable_log_stats": False,
    }
    with contextlib.ExitStack() as stack:

        def make(folder=model.folder, **options):
            llm = vllm.LLM(str(folder), **small | options)
            stack.callback(llm.llm_engine.engine_core.shutdown)
            return llm

        yield make
