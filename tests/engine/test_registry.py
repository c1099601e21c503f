"""A request's states between `Engine.add` and its last output."""

import threading

import pytest

from fd_backends import GuidedDecodingParams, InvalidRequestError, SamplingParams
from fd_backends.guided.compiling.engine_choice import EngineChooser

PLAIN = SamplingParams(max_tokens=3, ignore_eos=True)
GUIDED = SamplingParams(guided_decoding=GuidedDecodingParams(regex="a{9}"), enable_thinking=False)


@pytest.fixture
def may_compile(monkeypatch):
    """No grammar compiles until this event is set."""
    event, compile_ = threading.Event(), EngineChooser.compile
    monkeypatch.setattr(EngineChooser, "compile", lambda *a: event.wait(60) and compile_(*a))
    yield event
    event.set()


def test_a_sequences_status_says_what_it_waits_for(llm, may_compile):
    engine = llm.engine
    request = engine.prepare("a", GUIDED)
    [sequence] = request.sequences
    seen = [sequence.status]
    engine.pause()
    engine.add(request)
    seen.append(sequence.status)
    may_compile.set()
    while sequence.status == "compiling":
        engine.step()
    seen.append(sequence.status)
    assert engine.stats().num_waiting == 1
    engine.resume()
    engine.add(engine.prepare("a", PLAIN))
    seen.append(sequence.status)
    engine.step()
    seen.append(sequence.status)
    while engine.has_unfinished_requests():
        engine.step()
    assert " ".join([*seen, sequence.status]) == "new compiling held waiting running finished"


def test_a_request_that_is_aborted_before_it_starts_never_does(llm, may_compile):
    engine = llm.engine
    engine.pause()
    compiling, held = engine.prepare("a", GUIDED), engine.prepare("a", PLAIN)
    for request in (compiling, held):
        engine.add(request)
        engine.abort(request.request_id)
    assert engine.stats().num_waiting == 0
    is_done = threading.Event()
    compiling.grammar.add_done_callback(lambda _: is_done.set())  # It follows the engine's own.
    may_compile.set()
    assert is_done.wait(60)
    engine.resume()
    ends = [(one.outputs[0].finish_reason, one.weight_version) for one in engine.step()]
    assert ends == [("abort", None)] * 2 and not engine.has_unfinished_requests()


def test_a_request_is_added_once_and_its_id_is_free_after_its_end(llm):
    engine = llm.engine
    first, second = (engine.prepare("a", PLAIN, request_id="same") for _ in range(2))
    engine.add(first)
    for again in (first, second):
        with pytest.raises(InvalidRequestError, match="'same' has been added already"):
            engine.add(again)
    while engine.has_unfinished_requests():
        engine.step()
    with pytest.raises(InvalidRequestError, match="added already"):
        engine.add(first)
    engine.add(second)
    assert engine.stats().num_waiting == 1
