"""Stepping an engine: under `AsyncLLM`, in a caller's own loop, and with Ctrl-C in `LLM`."""

import asyncio
import contextlib
import itertools
import re
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from fd_backends import (
    AsyncLLM,
    EngineError,
    GuidedDecodingParams,
    InvalidRequestError,
    SamplingParams,
)
from fd_backends.runner import OpsRunner
from fd_backends.sampling import Processor
from tests.conftest import ROOT
from tests.scripted import joined
from tests.server.conftest import until

SHORT = SamplingParams(max_tokens=5, seed=1, ignore_eos=True, logprobs=1)
LONG = SamplingParams(max_tokens=1500, seed=1, ignore_eos=True)
CHAT = [{"role": "user", "content": "the"}]


def samples(results):
    return [result.outputs for result in results]


def is_idle(engine):
    stats = engine.stats()
    return stats.num_free_blocks == stats.num_blocks and not stats.num_waiting


class Gate(Processor):
    """Holds the engine's thread at a sequence's third token until it is opened."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def edits(self, sequence):
        if len(sequence.output_token_ids) == 2:
            self.reached.set()
            assert self.opened.wait(60)


@pytest.fixture
def run(model, plugins):
    """Runs a coroutine function, which gets an `AsyncLLM`."""

    async def main(use):
        async with AsyncLLM(model.folder, backend="cpu", plugins=plugins) as llm:
            return await asyncio.wait_for(use(llm), 120)

    return lambda use: asyncio.run(main(use))


def test_async_calls_share_steps_and_give_the_blocking_results(run, llm):
    prompts = [[number] * (3 + number) for number in range(9)]

    async def use(engine):
        singly = await asyncio.gather(*(engine.generate(prompt, SHORT) for prompt in prompts))
        streamed = [delta async for delta in engine.stream(prompts[0], SHORT)]
        chatted = [delta async for delta in engine.stream_chat(CHAT, SHORT)]
        return (
            samples(itertools.chain(*singly)),
            samples(await engine.generate(prompts, SHORT)),
            samples([joined(streamed), joined(chatted), *await engine.chat(CHAT, SHORT)]),
            await engine.generate([], SHORT),
        )

    expected, [chat] = samples(llm.generate(prompts, SHORT)), samples(llm.chat(CHAT, SHORT))
    assert run(use) == (expected, expected, [expected[0], chat, chat], [])


def test_a_step_does_not_block_the_event_loop_and_cancelling_aborts(run):
    async def use(llm):
        gate = Gate()
        params = SamplingParams(max_tokens=1500, ignore_eos=True, logits_processors=[gate])
        call = asyncio.ensure_future(llm.generate("a", params))
        await asyncio.to_thread(gate.reached.wait)
        with pytest.raises(InvalidRequestError, match="prompt"):
            await llm.generate("")
        call.cancel()
        await asyncio.wait([call])
        gate.opened.set()
        await llm.resume()  # Commands run in order, so the abort has been done.
        return is_idle(llm.engine)

    assert run(use)


def test_async_calls_wait_through_a_pause_and_get_the_new_weights(run, make_llm, other):
    async def use(llm):
        await llm.pause()
        held = asyncio.ensure_future(llm.generate("a", SHORT))
        await asyncio.to_thread(until, lambda: llm.engine.stats().num_waiting == 1)
        version = await llm.update_weights(other.folder, version="new")
        await llm.sleep()
        await llm.wake_up()
        assert not held.done()
        await llm.resume()
        [result] = await held
        return version, result.weight_version, result.outputs

    assert run(use) == ("new", "new", make_llm(other.folder).generate("a", SHORT)[0].outputs)


def test_a_failed_step_ends_async_requests_with_a_code_and_closing_ends_waiting_calls(
    run, monkeypatch
):
    async def use(llm):
        with monkeypatch.context() as patch:
            patch.setattr(OpsRunner, "sample", lambda *_: 1 / 0)
            [failed] = await llm.generate("a", SHORT)
        [healthy] = await llm.generate("a", SHORT)
        await llm.pause()
        held = asyncio.ensure_future(llm.generate("a", SHORT))
        await asyncio.to_thread(until, lambda: llm.engine.stats().num_waiting == 1)
        await llm.close()
        for call in (held, llm.generate("a"), llm.resume()):
            with pytest.raises(EngineError, match="closed"):
                await call
        return failed.outputs[0].error_code, healthy.outputs[0].finish_reason

    assert run(use) == ("step_failed", "length")


@pytest.mark.parametrize("own_step", [False, True])
def test_a_callers_own_loop_can_update_weights_and_loses_no_output(make_llm, other, own_step):
    old, new = (make_llm(*folder).generate("a", SHORT)[0] for folder in ((), (other.folder,)))
    engine, deltas = make_llm().engine, []

    def step():
        deltas.extend(engine.step())

    engine.add(engine.prepare("a", SHORT, request_id="old"))
    step()
    assert engine.update_weights(other.folder, step=step if own_step else None) == "1"
    assert engine.has_unfinished_requests() != own_step
    engine.pause()
    engine.add(engine.prepare("a", SHORT, request_id="new"))
    step()
    assert engine.hold_reason == "the engine is paused; call resume"
    assert {delta.request_id for delta in deltas} == {"old"}
    engine.resume()
    while engine.has_unfinished_requests():
        step()
    results = [joined([d for d in deltas if d.request_id == name]) for name in ("old", "new")]
    assert samples(results) == samples([old, new])
    assert [result.weight_version for result in results] == ["0", "1"]


def test_a_stream_that_nobody_reads_stands_still(llm):
    stream = llm.stream("a", LONG)
    read = [next(stream) for _ in range(3)]
    llm.pause("abort")
    assert len(joined([*read, *stream]).outputs[0].token_ids) == 3


@contextlib.contextmanager
def interrupt_at(instruction):
    """Raises `KeyboardInterrupt` in this thread, at that instruction of the project's code."""
    count, fired = itertools.count(), []

    def trace(frame, event, _):
        frame.f_trace_opcodes = True
        if event == "opcode" and next(count) == instruction:
            fired.append(True)
            raise KeyboardInterrupt
        return (
            trace
            if "fd_backends/engine" in frame.f_code.co_filename
            or "interrupts" in frame.f_code.co_filename
            else None
        )

    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield fired
    finally:
        sys.settrace(None)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("call", ["generate", "stream", "update_weights"])
def test_ctrl_c_at_any_instruction_leaves_the_llm_usable_and_harms_no_other_call(llm, model, call):
    quick = SamplingParams(max_tokens=2, seed=1, ignore_eos=True)
    guided = SamplingParams(max_tokens=2, guided_decoding=GuidedDecodingParams(regex="a+"))
    act = {
        "generate": lambda: llm.generate(["a", "b"], guided, use_tqdm=False),
        "stream": lambda: list(llm.stream("a", quick)),
        "update_weights": lambda: llm.update_weights(model.folder),
    }[call]
    expected = samples(llm.generate("the", quick))
    with ThreadPoolExecutor(1) as pool:
        for instruction in itertools.count():
            beside = pool.submit(llm.generate, "the", quick, use_tqdm=False)
            with interrupt_at(instruction) as fired:
                act()
            assert samples(beside.result(60)) == expected
            assert samples(llm.generate("the", quick, use_tqdm=False)) == expected
            if not fired:
                break
    assert instruction > 50 and is_idle(llm.engine)


def test_a_hook_that_calls_its_own_llm_fails_and_does_not_hang(llm):
    class Nested(Processor):
        def edits(self, sequence):
            llm.generate("a")

    [output] = llm.generate("a", SamplingParams(logits_processors=[Nested()]))[0].outputs
    assert "a hook cannot wait" in output.error


def test_the_pages_programs_run(smol, capsys):
    page = (ROOT / "docs" / "usage.md").read_text().partition("### Asyncio and your own loop")[2]
    texts = []
    for program in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(program, {})
        texts.append(capsys.readouterr().out)
    assert texts[0].startswith(texts[1] + "\n") and texts[1].startswith(" a city")


def interrupted_while_draining(llm, command):
    """Presses Ctrl-C in a step that `command` waits for. Returns the stream that it was ending."""
    caught = threading.Event()

    class CtrlC(Processor):
        def edits(self, sequence):
            if llm.engine.hold_reason and not caught.is_set():
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                assert caught.wait(60)

    params = SamplingParams(max_tokens=50, ignore_eos=True, logits_processors=[CtrlC()])
    next(stream := llm.stream("a", params))
    with pytest.raises(KeyboardInterrupt):
        command()
    caught.set()
    return stream


def test_a_call_after_an_interrupted_pause_is_told_to_resume(llm):
    stream = interrupted_while_draining(llm, llm.pause)
    with pytest.raises(EngineError, match="call resume"):
        llm.generate("a")
    llm.resume()
    assert joined(stream).outputs[0].finish_reason == "length"


def test_an_update_that_is_interrupted_while_it_waits_is_given_up(llm, other):
    before = samples(llm.generate("a", SHORT))
    stream = interrupted_while_draining(llm, lambda: llm.update_weights(other.folder))
    assert joined(stream).outputs[0].finish_reason == "length"
    assert (samples(llm.generate("a", SHORT)), llm.weight_version) == (before, "0")


def test_a_step_that_fails_during_an_update_fails_the_update(llm, other, monkeypatch):
    before = samples(llm.generate("a", SHORT))
    next(stream := llm.stream("a", LONG))
    with monkeypatch.context() as patch, pytest.raises(EngineError, match="ZeroDivisionError"):
        patch.setattr(OpsRunner, "sample", lambda *_: 1 / 0)
        llm.update_weights(other.folder)
    assert joined(stream).outputs[0].error_code == "step_failed"
    assert (samples(llm.generate("a", SHORT)), llm.weight_version) == (before, "0")


def test_control_commands_take_turns_while_the_first_waits_for_steps(run):
    async def use(llm):
        first = await anext(stream := llm.stream("a", LONG))
        await asyncio.gather(llm.sleep(2), llm.pause(), llm.wake_up(), llm.resume())
        reason = llm.engine.hold_reason
        return reason, len(joined([first, *[one async for one in stream]]).outputs[0].token_ids)

    assert run(use) == ("sleep discarded the weights; call update_weights", 1500)


def test_a_call_is_aborted_by_its_request_id(run):
    long = SamplingParams(max_tokens=100, ignore_eos=True, seed=0)

    async def use(llm):
        other = asyncio.create_task(llm.generate([[5, 6]], long))
        await llm.pause()
        held = asyncio.create_task(llm.generate([[5], [6]], long, request_id="0"))
        await asyncio.sleep(0)  # It has begun, and is still being prepared.
        with pytest.raises(InvalidRequestError, match="still running"):
            await llm.generate([[5]], long, request_id="0")
        await llm.abort(["0", "unknown"])
        assert [(one.request_id, one.outputs[0].finish_reason) for one in await held] == [
            ("0-0", "abort"),
            ("0-1", "abort"),
        ]
        await llm.resume()
        tokens = []
        many = SamplingParams(n=200, max_tokens=100, ignore_eos=True, seed=0)
        async for delta in llm.stream([[5, 6]], many, request_id="0"):
            tokens += [token for one in delta.outputs if not one.index for token in one.token_ids]
            await llm.abort(delta.request_id)
        assert delta.outputs[-1].finish_reason == "abort"
        [whole] = (await other)[0].outputs
        assert whole.finish_reason == "length"
        assert tokens and tokens == whole.token_ids[: len(tokens)]

    run(use)


def test_one_of_a_streams_requests_is_aborted_by_its_id(llm):
    stream = llm.stream([[5], [6]], SamplingParams(max_tokens=50, ignore_eos=True))
    llm.abort((first := next(stream)).request_id)
    ends = {one.request_id: one.outputs[0].finish_reason for one in stream}
    assert (ends.pop(first.request_id), *ends.values()) == ("abort", "length")
