"""Slow compilations, validations and masks: they hold up nobody, and they really stop."""

import concurrent.futures
import gc
import json
import os
import subprocess
import sys
import threading
import time
import weakref

import msgspec
import numpy as np
import psutil
import pytest

from fd_backends import GuidedDecodingParams, InvalidRequestError
from fd_backends.guided import threads as workers
from fd_backends.guided.compiling import compiler, reply_checker
from fd_backends.guided.compiling.compiler import GrammarCompiler
from fd_backends.guided.grammar import Grammar
from fd_backends.guided.isolation.fork_server import ForkServer
from fd_backends.guided.isolation.pool import Job, ProcessPool
from fd_backends.guided.masks import filling as masks
from fd_backends.guided.masks import guide
from fd_backends.guided.masks.guide import Guide
from fd_backends.guided.params import constraint_of
from tests.guided.test_grammars import VOCABULARY, grammar_of
from tests.server.conftest import until

BACKTRACKS = {"type": "string", "pattern": "^(?=(a|aa)+$)"}
ENDLESS = json.dumps("a" * 90 + "b")


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def job(function, *arguments, seconds=60):
    return Job(
        function=function,
        arguments=arguments,
        size=0,
        group=object(),
        seconds=seconds,
        subject="it",
    )


@pytest.fixture
def pool():
    made = ProcessPool(64 << 20)
    yield made
    made.close()


@pytest.fixture
def grammars():
    made = GrammarCompiler(VOCABULARY, "auto")
    yield made
    made.close()


def start(grammars, **constraint):
    return grammars.compile(constraint_of(GuidedDecodingParams(**constraint)))


def slow_schema(number):
    """Each of its thousands of different nodes is checked against the metaschema, in Python."""
    return {"anyOf": [{"minimum": number, "maximum": 100 + n} for n in range(20_000)]}


@pytest.mark.parametrize("end", ["timeout", "cancel", "close"])
def test_job_that_has_ended_leaves_no_process(pool, tmp_path, end):
    mark = tmp_path / "pid"
    source = f"import os, time; open({str(mark)!r}, 'w').write(str(os.getpid())); time.sleep(99)"
    future = pool.submit(job(exec, source, seconds=0.3 if end == "timeout" else 60))
    until(lambda: mark.exists() and mark.read_text())
    if end == "cancel":
        assert future.cancel() and concurrent.futures.wait([future], 60).done == {future}
    elif end == "close":
        pool.close()
        assert "has been closed" in future.result(0)
    else:
        assert future.result() == "it took more than 0.3 s; simplify it"
    until(lambda: is_gone(int(mark.read_text())))


@pytest.mark.parametrize("call", [(bytearray, 1 << 30), (os.abort,)], ids=["memory", "crash"])
def test_job_that_kills_its_worker_fails_alone(pool, call):
    assert pool.submit(job(*call)).result() == "it crashed, or needed more than 64 MiB of memory"
    assert pool.submit(job(abs, -3)).result() == 3


def test_slow_jobs_take_turns_and_leave_workers_for_a_quick_one(pool, tmp_path):
    gate = tmp_path / "gate"
    source = f"import os, time\nwhile not os.path.exists({str(gate)!r}): time.sleep(0.01)"
    slow = [pool.submit(job(exec, source, {})) for _ in range(6)]
    until(lambda: len(pool._running) == 4)
    assert pool.submit(job(abs, -3)).result() == 3
    assert not any(future.done() for future in slow)
    gate.touch()
    assert [future.result() for future in slow] == [None] * 6


def test_long_job_runs_on_at_a_lower_priority(pool):
    source = f"import os, time\nwhile os.nice(0) < {min(os.nice(0) + 5, 19)}: time.sleep(0.01)"
    assert pool.submit(job(exec, source, {})).result() is None


def test_small_grammars_overtake_slow_ones_which_are_then_refused(grammars, monkeypatch):
    start(grammars, json={"type": "null"}).result()
    start(grammars, regex="warm").result()
    monkeypatch.setattr(compiler, "COMPILE_SECONDS", 1.0)
    constraints = [constraint_of(GuidedDecodingParams(json=slow_schema(n))) for n in range(6)]
    slow = [grammars.compile(constraint) for constraint in constraints]
    monkeypatch.undo()
    for small in start(grammars, regex="yes|no"), start(grammars, json={"type": "boolean"}):
        small.result()
    assert not all(future.done() for future in slow)
    for future in slow:
        with pytest.raises(InvalidRequestError, match="compiling it took more than 1 s"):
            future.result()


@pytest.mark.parametrize(
    ("constraint", "text", "cut", "problem", "at_once"),
    [
        ({"regex": "ab(cd)?"}, "ab", False, None, True),
        ({"regex": "ab(cd)?"}, "ab", True, None, False),
        ({"regex": "ab(cd)?"}, "abc", True, "a stop string", False),
        ({"choice": ["ab"]}, "a", True, "a stop string", True),
        ({"json_object": True}, "{}", False, None, True),
        ({"json": {"uniqueItems": True}}, "[1,2]", False, None, False),
        ({"json": {"uniqueItems": True}}, "[1,1]", False, "`uniqueItems`", False),
        ({"json": {"uniqueItems": True}}, "[1,1]", True, "`uniqueItems`", False),
    ],
)
def test_check_gives_the_violation(constraint, text, cut, problem, at_once):
    future = Guide(grammar_of(**constraint), VOCABULARY).check(text, cut=cut)
    assert future.done() or not at_once
    assert problem in future.result() if problem else future.result() is None


def test_quick_check_overtakes_many_slow_ones(grammars):
    one = Guide(start(grammars, json=BACKTRACKS).result(), VOCABULARY)
    slow = [one.check(ENDLESS, cut=False) for _ in range(64)]
    assert one.check('"aa"', cut=False).result() is None
    assert sum(future.cancel() for future in slow) > 32


def test_checks_that_only_wait_end_at_their_limit_too(grammars, monkeypatch):
    one = Guide(start(grammars, json=BACKTRACKS).result(), VOCABULARY)
    monkeypatch.setattr(reply_checker, "CHECK_SECONDS", 0.2)
    slow = [one.check(ENDLESS, cut=False) for _ in range(64)]
    assert all("took more than 0.2 s, waiting included" in future.result() for future in slow)
    assert msgspec.json.decode(msgspec.json.encode(slow[0].result())) == slow[0].result()


def test_collected_compiler_lets_go_of_the_fork_server(monkeypatch):
    monkeypatch.setattr(ForkServer, "_shared", weakref.WeakValueDictionary())
    made = GrammarCompiler(VOCABULARY, "auto")
    start(made, json={"type": "null"}).result()
    process = ForkServer.shared()._process
    del made
    until(lambda: gc.collect() < 0 or process.poll() is not None or time.sleep(0.5))


SCRIPT = """
import os
from fd_backends.guided.isolation.pool import Job, ProcessPool
print("top", flush=True)
def run(function, *arguments):
    return pool.submit(
        Job(function=function, arguments=arguments, size=0, group=None, seconds=99, subject="it")
    )
pool = ProcessPool(1 << 30)
print(run(eval, "[m for m in __import__('sys').modules if m.startswith(('torch.', 'transformers.'))]").result())
print(run(eval, "__import__('os').getpid(), __import__('os').getppid()").result(), flush=True)
run(exec, "__import__('time').sleep(99)").result()
"""  # noqa: E501


def test_unguarded_script_runs_once_and_its_killing_leaves_no_child(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as process:
        top, frameworks, pids = (process.stdout.readline() for _ in range(3))
        process.kill()
        assert (top, frameworks, process.stdout.read()) == ("top\n", "[]\n", "")
    until(lambda: all(is_gone(int(pid)) for pid in pids.strip("()\n").split(",")))


def test_slow_masks_of_one_grammar_share_few_threads_and_are_demoted_when_late(monkeypatch):
    gate, threads, healthy = threading.Event(), [], grammar_of(regex="a")

    def stuck():
        threads.append(threading.current_thread())
        gate.wait()
        return healthy.new_matcher()

    slow = Grammar(engine="stuck", new_matcher=stuck)
    guides = [Guide(healthy, VOCABULARY), *(Guide(slow, VOCABULARY) for _ in range(100))]
    monkeypatch.setattr(masks, "usable_cpus", lambda: 4)
    monkeypatch.setattr(guide, "MASK_SECONDS", 1e9)
    filler = masks.MaskFiller(lambda *shape: np.zeros(shape, np.int32))
    try:
        filler.start(guides)
        filler.wait()
        until(lambda: filler.check_late_batches() or (len(threads) > 1 and not guides[0].busy))
        assert len(threads) == 2 and bytes(np.flatnonzero(guides[0].waiting_mask).tolist()) == b"\3"
        monkeypatch.setattr(guide, "MASK_SECONDS", -1)
        filler.check_late_batches()
        assert [one.error_code for one in guides if one.error] == ["grammar_too_slow"] * 2
        assert {thread.name for thread in threads[:2]} == {workers._DEMOTED}
        if sys.platform == "linux":
            assert os.sched_getscheduler(threads[0].native_id) == os.SCHED_IDLE
    finally:
        gate.set()
    until(lambda: not any(thread.is_alive() for thread in threads[:2]))
