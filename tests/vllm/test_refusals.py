"""What the plugin cannot do is refused by name."""

import importlib.metadata

import pytest
import vllm
from vllm.exceptions import VLLMValidationError
from vllm.utils.import_utils import resolve_obj_by_qualname

import fd_backends_vllm
from fd_backends import FDBackendsError


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"enable_lora": True}, "lora_config=.* merge one adapter"),
        ({"kv_cache_dtype": "fp8"}, "cache_dtype='fp8' is not supported"),
        ({"tensor_parallel_size": 2}, "tensor_parallel_size=2 .* additional_config"),
        ({"enable_prompt_embeds": True}, "enable_prompt_embeds=True"),
        ({"weight_transfer_config": {"backend": "nccl"}}, "backend='nccl' .* use 'inproc'"),
        ({"additional_config": {"threads": 2}}, "has 'threads'; .* num_threads"),
        ({"dtype": "bfloat16"}, "the backend 'cpu' computes in float32"),
        ({"quantization": "awq"}, "this one is not quantized"),
    ],
)
def test_an_option_is_refused_at_start_up(make_vllm, options, message):
    with pytest.raises((FDBackendsError, ValueError), match=message):
        make_vllm(**options)


def test_a_parameter_is_refused_for_its_request(make_vllm):
    llm = make_vllm()
    for name, value in ("extra_args", {"a": 1}), ("prompt_logprob_token_ids", [[1]]):
        with pytest.raises(VLLMValidationError, match=name):
            llm.generate({"prompt_token_ids": [5, 6]}, vllm.SamplingParams(**{name: value}))


def test_an_unknown_backend_is_refused(make_vllm, monkeypatch):
    monkeypatch.setenv("FD_BACKEND", "abacus")
    with pytest.raises(Exception, match=r"'abacus' names no backend; installed are: .*cpu"):
        make_vllm()


@pytest.mark.parametrize("version", ["0.35.2", "0.37.0", "0.360.0"])
def test_another_vllm_is_refused(monkeypatch, version):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version)
    with pytest.raises(RuntimeError, match=f"needs vLLM 0.36, and {version} is installed"):
        resolve_obj_by_qualname(fd_backends_vllm.find_platform())()
