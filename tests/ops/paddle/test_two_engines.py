"""Two Paddle engines in one process, which share Paddle's current device and its one capture."""

import threading
from concurrent.futures import ThreadPoolExecutor

import paddle
import pytest

from fd_backends import SamplingParams
from fd_backends.contract import RunnerOptions
from fd_backends.ops import PaddleOps
from fd_backends.runner import OpsRunner

GREEDY = SamplingParams(max_tokens=3, temperature=0, ignore_eos=True)


class Placed(PaddleOps):
    """Notes Paddle's current device at each product, after giving other threads their chance."""

    def __init__(self, device, dtype):
        self.seen, self.inside, self.may_go_on = set(), threading.Event(), threading.Event()
        self.may_go_on.set()
        super().__init__(device, dtype)

    def linear(self, x, weight):
        self.inside.set()
        self.may_go_on.wait(0.02)
        self.seen.add(paddle.get_device())
        return super().linear(x, weight)


@pytest.fixture(autouse=True)
def pretended_cards(monkeypatch):
    """Paddle's current device takes any name, and all ops still run on the CPU."""
    current = ["cpu"]
    monkeypatch.setattr(paddle, "get_device", lambda: current[-1])
    monkeypatch.setattr(
        paddle, "set_device", lambda name: current.append(name) or paddle.CPUPlace()
    )


def test_engines_that_step_at_once_each_stay_on_their_device(llm_on, model):
    both = [Placed(f"card:{number}", "float32") for number in range(2)]
    llms = [llm_on(ops, model) for ops in both]
    alone = [llm.generate("the", GREEDY)[0].outputs for llm in llms]
    for ops in both:
        ops.may_go_on.clear()
    with ThreadPoolExecutor(2) as pool:
        together = [*pool.map(lambda llm: llm.generate("the", GREEDY)[0].outputs, llms)]
    assert together == alone
    assert [ops.seen for ops in both] == [{"card:0"}, {"card:1"}]


def test_an_engine_that_starts_does_not_move_a_running_step(llm_on, model):
    llm = llm_on(ops := Placed("card:0", "float32"), model)
    ops.inside.clear()
    ops.may_go_on.clear()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(llm.generate, "the", GREEDY)
        ops.inside.wait()
        OpsRunner(Placed("card:1", "float32"), RunnerOptions(dtype="float32"))
        running.result()
    assert ops.seen == {"card:0"}
