import dataclasses
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

from conformance_tests.runner.test_models import PASSAGE
from fd_backends import LLM, GuidedDecodingParams, SamplingParams
from tests.conftest import ROOT
from tests.levels import FULL_MODELS
from tests.models.comparing import tokens_and_logprobs


@pytest.fixture(scope="module")
def llm(smol):
    with LLM(smol.name, backend="cpu") as llm:
        yield llm


def test_tokens_and_logprobs_match_transformers_in_float32(llm, smol):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol.folder)
    turns = [{"role": "user", "content": PASSAGE * 5}]
    [result] = llm.chat(
        turns, SamplingParams(max_tokens=24, temperature=0, prompt_logprobs=0, logprobs=0)
    )
    output = result.outputs[0]
    assert (
        result.prompt_token_ids
        == tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    )
    assert output.text == tokenizer.decode(output.token_ids, skip_special_tokens=True)
    ids, actual = tokens_and_logprobs(result)
    with torch.no_grad():
        reference = transformers.AutoModelForCausalLM.from_pretrained(smol.folder, dtype="float32")
        expected = reference(torch.tensor([ids])).logits[0, :-1].log_softmax(-1).numpy()
    np.testing.assert_allclose(actual, expected[range(len(ids) - 1), ids[1:]], atol=1e-3, rtol=0)
    assert output.token_ids == expected[-len(output.token_ids) :].argmax(1).tolist()


def test_bits_do_not_depend_on_batch_chunks_cache_or_threads(llm, smol):
    params = SamplingParams(max_tokens=20, seed=7, ignore_eos=True, logprobs=1, prompt_logprobs=1)
    [cold], [warm] = (llm.generate(PASSAGE * 5, params) for _ in range(2))
    with LLM(
        smol.name,
        backend="cpu",
        max_num_batched_tokens=37,
        num_threads=3,
        enable_prefix_caching=False,
    ) as other:
        crowded = other.generate(["One", PASSAGE, PASSAGE * 5, "Two more"], params)[2]
        [rescored] = other.generate(
            [cold.prompt_token_ids + cold.outputs[0].token_ids],
            dataclasses.replace(params, max_tokens=0),
        )
    assert warm.num_cached_tokens > 256
    assert cold.outputs == warm.outputs == crowded.outputs
    assert cold.prompt_logprobs == warm.prompt_logprobs == crowded.prompt_logprobs
    assert rescored.prompt_logprobs[-20:] == cold.outputs[0].logprobs


def test_multi_byte_choices_come_back_exactly(llm):
    choices = ["巴黎🗼", "伦敦🎡"]
    [result] = llm.generate(
        "法国的首都是",
        SamplingParams(
            n=4, seed=0, logprobs=0, guided_decoding=GuidedDecodingParams(choice=choices)
        ),
    )
    for output in result.outputs:
        spelt = b"".join(
            entry[token].token_bytes
            for token, entry in zip(output.token_ids[:-1], output.logprobs, strict=False)
        )
        assert output.text in choices and spelt == output.text.encode()


def test_bad_word_is_banned_behind_a_space_too(llm):
    prompt, params = (
        "Rome is in Italy. The Eiffel Tower is in",
        SamplingParams(max_tokens=1, temperature=0),
    )
    free, banned = llm.generate(
        [prompt] * 2, [params, dataclasses.replace(params, bad_words=["Paris"])]
    )
    assert free.outputs[0].text == " Paris" != banned.outputs[0].text


@FULL_MODELS
@pytest.mark.usefixtures("smol")
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("extract", "Person(name='Mira', age=41, job='pilot')"),
        ("rank_answers", " Paris "),
        ("custom_hook", "{'Overruled': 0}"),
    ],
)
def test_example(name, expected):
    lines = subprocess.check_output(
        [sys.executable, ROOT / "examples" / f"{name}.py"], text=True
    ).splitlines()
    assert expected in lines[0] and expected not in lines[1]
