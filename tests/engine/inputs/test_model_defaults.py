"""Where a model's `generation_config.json` applies, and where draws must stay neutral."""

import asyncio
import io
import json
import os
import sys

import pytest
from transformers import GenerationConfig

from fd_backends import AsyncLLM, ConfigError, EngineOptions, SamplingParams
from fd_backends.engine.scheduling.sequence import Sequence
from tests.server.conftest import client_of

NARROW = {"top_k": 2, "top_p": 0.8, "repetition_penalty": 1.05, "temperature": 0.7}
UNSET = dict.fromkeys(NARROW)


def draws(llm, **fields):
    [result] = llm.generate([[5, 6, 7]], SamplingParams(n=32, max_tokens=2, seed=1, **fields))
    return [output.token_ids for output in result.outputs]


def test_only_a_field_that_is_none_takes_the_models_default(make_llm, edited, llm):
    narrow = make_llm(edited(generation_config=NARROW))
    assert draws(narrow) == draws(llm)
    assert draws(narrow, **UNSET) == draws(llm, **NARROW) != draws(llm)


@pytest.fixture
def applied(monkeypatch):
    """The length and the five sampling fields with which each sequence runs."""
    found, init = [], Sequence.__init__

    def recording(*arguments, settings, max_tokens, **others):
        found.append(
            {name: getattr(settings, name) for name in ("temperature", "top_p", "top_k", "min_p")}
            | {"repetition_penalty": (settings.penalties or [1])[0], "max_new_tokens": max_tokens}
        )
        init(*arguments, settings=settings, max_tokens=max_tokens, **others)

    monkeypatch.setattr(Sequence, "__init__", recording)
    return found


OWN = NARROW | {"min_p": 0.1, "max_new_tokens": 20}
TURNS = [{"role": "user", "content": "a"}]


def test_a_call_without_params_takes_the_models_defaults(make_llm, edited, applied):
    llm = make_llm(folder := edited(generation_config=OWN))
    llm.generate("a"), llm.chat(TURNS), [*llm.stream("a")], [*llm.stream_chat(TURNS)]

    async def ask():
        async with AsyncLLM(folder, backend="cpu") as other:
            await other.generate("a"), await other.chat(TURNS)

    asyncio.run(ask())
    assert applied == [OWN] * 6


def test_the_server_fills_in_the_models_defaults_and_says_so(make_llm, edited, applied, caplog):
    with client_of(make_llm(edited(generation_config=OWN))) as client:
        client.post("/v1/chat/completions", json={"messages": TURNS})
        client.post("/v1/completions", json={"prompt": "a", "max_tokens": None})
        client.post("/v1/responses", json={"input": "a"})
        client.post("/v1/completions", json={"prompt": "a", "max_tokens": 16, "top_p": 1})
    assert applied == [OWN] * 3 + [OWN | {"max_new_tokens": 16, "top_p": 1}]
    assert "top_k=2" in caplog.messages[0] and "max_tokens=20" in caplog.messages[0]


def test_the_commands_fill_in_the_models_defaults(cli, edited, applied, tmp_path, monkeypatch):
    flags = "--model", edited(generation_config=OWN)
    lines = [{"prompt": "a"}, {"url": "/v1/completions", "body": {"prompt": "a"}}]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"a\n")))
    cli("chat", *flags), cli("generate", "a", *flags), cli("generate", "--input", "in", *flags)
    cli("generate", "--input", "in", *flags, "--max-tokens", 30, "--top-k", 3)
    assert applied == [OWN] * 4 + [OWN | {"max_new_tokens": 30, "top_k": 3}] * 2


def test_generation_config_vllm_keeps_only_the_stop_tokens(make_llm, edited, llm, caplog):
    stop = draws(llm)[0][0]
    folder = edited(generation_config=NARROW | {"eos_token_id": stop, "num_beams": 2})
    neutral = make_llm(folder, generation_config="vllm")
    assert neutral.get_default_sampling_params() == SamplingParams()
    assert draws(neutral, **UNSET)[0] == [stop] and not caplog.messages


def test_every_key_of_the_file_is_applied_or_warned_of(make_llm, edited, caplog):
    applied = {*NARROW, "min_p", "do_sample", "max_new_tokens", "eos_token_id"}
    keys = {*GenerationConfig().to_dict(), "unheard_of"} - applied
    make_llm(edited(generation_config=dict.fromkeys(keys, 7)))
    [warning] = caplog.messages
    silent = keys - {*warning.replace(",", " ").split()}
    harmless = ("output_", "return_", "_", "bos_", "pad_", "use_cache", "cache_", "transformers_")
    assert {key for key in silent if not key.startswith(harmless)} <= {
        "compile_config",
        "disable_compile",
    }


def test_forked_children_draw_samples_of_their_own(make_llm):
    llm, params = make_llm(seed=None), SamplingParams(max_tokens=16, temperature=5, ignore_eos=True)

    def reply():
        return repr(llm.generate([[5]], params)[0].outputs[0].token_ids).encode()

    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.write(writing, reply())
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        assert pipe.read() not in (b"", reply())
    os.waitpid(child, 0)


@pytest.mark.parametrize(
    ("text", "size"),
    [("32k", 32_000), ("32K", 32_768), ("25.6k", 25_600), ("1M", 1 << 20), ("9", 9)],
)
def test_a_size_is_read_as_vllm_reads_it(text, size):
    assert EngineOptions(max_model_len=text).max_model_len == size


@pytest.mark.parametrize("text", ["1.5", "k", "32kb", "-4k"])
def test_text_that_is_no_size_is_refused(text):
    with pytest.raises(ConfigError, match="max_model_len"):
        EngineOptions(max_model_len=text)
