"""What a step launches, and what crosses between the host and the device."""

import dataclasses
import itertools

import paddle
import pytest

from fd_backends.contract import FreeMemory
from fd_backends.ops import PaddleOps
from tests.ops.paddle import work

READS = ("item", "tolist", "cpu", "__bool__", "__int__", "__float__", "__index__", "__array__")


class AsOnADevice(PaddleOps):
    def __init__(self):
        super().__init__("cpu", "float32")
        self._device.is_host = False
        self._device.drop_outgrown_buffers = lambda max_growth: None
        self.logits_slice_bytes = 4 * 331 * 4  # A prompt's scores take several slices.

    def free_memory(self):
        return FreeMemory(num_bytes=1 << 30, shared_with_host=False)

    def peak_memory(self, run):
        return 0

    def release_memory(self):
        pass


def steps(llm, prompts, params):
    """Yields a function for each step."""
    for prompt, asked in zip(prompts, params, strict=True):
        (request := llm.engine.prepare(prompt, asked)).wait()
        llm.engine.add(request)
    while llm.engine.has_unfinished_requests():
        yield llm.engine.step


@pytest.fixture
def traffic_of(monkeypatch, kernels_of):
    """Calls a function, and returns the sizes of the arrays that each of its waits fetched."""
    numpy, to_tensor, events = paddle.Tensor.numpy, paddle.to_tensor, []

    def fetch(tensor):
        events.append(tensor.size)
        return numpy(tensor)

    def on_the_host(array, place=None):
        assert isinstance(place, paddle.CPUPlace), "to_tensor waits for a device"
        return to_tensor(array, place=place)

    def watch(run):
        events.clear()
        with monkeypatch.context() as patch:
            patch.setattr(paddle.Tensor, "numpy", fetch)
            patch.setattr(paddle, "to_tensor", on_the_host)
            for name in READS:
                patch.setattr(paddle.Tensor, name, lambda *_, n=name: pytest.fail(f"Tensor.{n}"))
            for op in ("linear", "edit_logits", "draw", "logprobs"):
                patch.setattr(AsOnADevice, op, marking(getattr(PaddleOps, op)))
            run()
        return [
            [*sizes]
            for launch, sizes in itertools.groupby(events, "op".__eq__)
            if launch is not True
        ]

    def marking(op):
        return lambda *args: events.append("op") or op(*args)

    return watch


def test_a_step_waits_once_and_fetches_only_results(llm_on, model, traffic_of):
    ops = AsOnADevice()
    llm = llm_on(ops, model)
    asked = [*work.WITHOUT_ROW_HOOKS[:1], *work.WITHOUT_ROW_HOOKS[2:]]
    asked = [dataclasses.replace(one, top_k=0, top_p=1) for one in asked]
    first, *later = map(traffic_of, steps(llm, work.prompts(4), asked))
    drawn = [4, 4, 4, 4 * 3, 4 * 3, 4]  # The ids, and five arrays of scores with 3 top tokens.
    assert first == [drawn + [4, 4, 4 * 2, 4 * 2, 4] * 2 + [1, 1, 2, 2, 1]]
    assert later == [[drawn]] * 3
    assert ops._device._in_transit == []


def test_top_p_also_fetches_each_rows_best_tokens_and_never_a_whole_row(llm_on, model, traffic_of):
    running = steps(llm_on(AsOnADevice(), model), work.prompts(3), [work.params(top_p=0.01)] * 3)
    assert traffic_of(next(running)) == [[3 * 128, 3 * 128, 3 * 2, 3, 3]]


def test_a_hook_that_asks_for_its_row_gets_that_row_alone(llm_on, model, traffic_of):
    llm = llm_on(AsOnADevice(), model)
    running = steps(llm, work.prompts(3), [work.params(), work.EVERYTHING[-1], work.params()])
    assert traffic_of(next(running)) == [[331], [3]]


def test_operators_in_a_decode_step_do_not_grow_with_the_batch(llm_on, model, kernels_of):
    def count(copies, **budget):
        ops = PaddleOps("cpu", "float32")
        vars(ops).update(budget)
        llm = llm_on(ops, model, max_num_seqs=64, max_num_batched_tokens=4096, num_blocks=400)
        prompts = [[copy, *prompt] for copy in range(copies) for prompt in work.prompts(5)]
        # Without min_p, some row is sorted for its top_k, whatever the logits are.
        asked = [dataclasses.replace(one, min_p=0) for one in work.WITHOUT_ROW_HOOKS]
        running = steps(llm, prompts, asked * copies)
        for _ in range(2):
            next(running)()
        return len(kernels_of(next(running)))

    assert count(1) == count(12) > 100
    assert count(12, gather_bytes=100_000) > count(12)
