"""The workbench's figures on a simulated device, whose true speeds are known."""

import time

import pytest

from fd_backends import EngineOptions, ops
from fd_backends.contract import FreeMemory, Ops
from fd_backends.ops import NumpyOps
from fd_backends.plugins import Plugins
from fd_backends.workbench import ceilings, page
from fd_backends.workbench.comparing import profile_ops
from fd_backends.workbench.steps import Workload
from tests.kernels.paged_vendor import Vendor
from tests.workbench import simulated
from tests.workbench.test_workbench import rows


@pytest.fixture
def clock(monkeypatch):
    clock = simulated.Clock()
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    return clock


@pytest.fixture
def device(clock, monkeypatch):
    """Its class, which also takes the place of the portable ops."""
    monkeypatch.setattr(ops, "NumpyOps", kind := simulated.device_on(clock))
    return kind


@pytest.fixture
def profile_of(model):
    def run(kind, rounds=1, features=(), **options):
        plugins = Plugins(backends={"mine": Vendor("mine", kind, features=features)})
        options, workload = (
            EngineOptions(backend="mine", **options),
            Workload(sequences=1, context=4, prefill=40),
        )
        return profile_ops(str(model.folder), options, workload, rounds, plugins=plugins)[0]

    return run


def assert_true_times(profile):
    """Of a product of one row, whose weights would fit in the cache, and of a small op."""
    decode = rows(profile.steps[0])
    down = decode["linear (down)"]
    _, inputs, outputs = map(int, down.shape.split(" x "))
    assert down.seconds_per_call == pytest.approx(4 * inputs * outputs / simulated.BANDWIDTH)
    assert decode["rope"].seconds_per_call == pytest.approx(simulated.SMALL_OP)
    assert profile.ceilings.flops_per_second == pytest.approx(simulated.FLOPS, rel=0.05)


def test_the_slow_op_is_named_and_the_others_get_their_true_figures(clock, device, profile_of):
    class SlowSilu(device):
        def gated_silu(self, gate_up):
            clock.queue(99 * simulated.SMALL_OP)
            return super().gated_silu(gate_up)

    assert_true_times(profile := profile_of(SlowSilu))
    for step in profile.steps:
        slowest, *others = step.ops
        assert (slowest.op, slowest.kernel) == ("gated_silu", "SlowSilu")
        assert slowest.seconds_per_call == pytest.approx(0.1, rel=0.01)
        assert slowest.bytes_per_second == pytest.approx(slowest.bytes / 0.2, rel=0.01)
        assert slowest.flops_per_second == pytest.approx(slowest.flops / 0.2, rel=0.01)
        assert slowest.speedup == pytest.approx(0.01, rel=0.01)
        assert [other.speedup for other in others] == pytest.approx([1] * 15)
    assert profile.ceilings.bytes_per_second == pytest.approx(simulated.BANDWIDTH, rel=0.01)
    assert profile.advice().startswith("Most to gain: gated_silu.")


def test_attention_finds_the_keys_of_earlier_steps_in_memory(clock, device, profile_of):
    class ReadsItsCache(device):
        def attention(self, qkv, cache, plan, options):
            clock.queue(clock.read(cache))
            self.cache_bytes.add(cache.nbytes)
            return NumpyOps.attention(self, qkv, cache, plan, options)

    ReadsItsCache.cache_bytes = set()
    decode, _ = profile_of(ReadsItsCache).steps
    seconds = max(ReadsItsCache.cache_bytes) / simulated.BANDWIDTH
    assert rows(decode)["attention"].seconds_per_call == pytest.approx(seconds)


def test_a_machine_that_slows_down_favours_neither_side(clock, device, profile_of):
    clock.growth_per_op = 1.0005
    for timing in profile_of(device, rounds=4).steps[0].ops:
        assert timing.seconds_range[1] > 1.1 * timing.seconds_range[0]
        assert timing.speedup == pytest.approx(1, abs=0.02)
        assert timing.speedup_range[0] <= 1 <= timing.speedup_range[1]


@pytest.mark.parametrize(
    ("methods", "cause"),
    [
        ({"wait_for_device": lambda self, results: None}, "returned before the device"),
        ({"wait_for_device": Ops.wait_for_device}, "is missing"),
        ({"download": None}, "is missing"),
    ],
    ids=["a barrier that does not wait", "the default", "a barrier from another base"],
)
def test_without_a_sound_barrier_the_times_are_still_true(device, profile_of, methods, cause):
    methods = {name: method or getattr(device, name) for name, method in methods.items()}
    assert_true_times(profile := profile_of(type("Mine", (device,), methods)))
    assert cause in " ".join(profile.notes())


def test_a_device_for_which_nothing_waits_gets_no_figures(device, profile_of, monkeypatch):
    class NeverWaits(device):
        def linear(self, x, weight):
            return NumpyOps.linear(self, x, weight) if len(x) < 128 else x

    monkeypatch.setattr(ceilings, "_SIDES", (128, 2048))
    profile = profile_of(NeverWaits)
    assert [one.op for step in profile.steps for one in step.ops] == ["the whole step"] * 2
    assert "Only whole steps can be timed: a product of side 2048" in " ".join(profile.notes())
    assert profile.ceilings.flops_per_second <= simulated.FLOPS


def test_an_op_that_beats_the_ceiling_is_refused(clock, device, profile_of):
    class Impossible(device):
        def logits(self, x, weight):
            clock.queue(1e-6)
            return NumpyOps.linear(self, x, weight)

        def rope(self, *args):
            return NumpyOps.rope(self, *args)

    profile = profile_of(Impossible)
    for op, cause in (("logits", "times as fast as the bandwidth allows"), ("rope", "")):
        timing = rows(profile.steps[0])[op]
        assert timing.refused and cause in timing.refused
        assert timing.speedup is timing.share_of_ceiling is timing.bytes_per_second is None
        assert f"The figures of {op} in" in page.to_html(profile)
    assert profile.ceilings.bytes_per_second == pytest.approx(simulated.BANDWIDTH, rel=0.01)


def test_an_integer_product_is_held_to_the_integer_ceiling(device, profile_of):
    profile = profile_of(device, features=["int8_activations"], quantization="w8a8")
    down = rows(profile.steps[-1])["quantized_linear (down)"]
    assert profile.ceilings.integer_ops_per_second == pytest.approx(simulated.INTEGER_OPS, rel=0.01)
    assert (down.bound, down.share_of_ceiling) == ("integer OP/s", pytest.approx(1, rel=0.01))


def test_models_that_do_not_fit_together_are_measured_one_after_the_other(
    device, profile_of, monkeypatch
):
    started = []
    monkeypatch.setattr(device, "__init__", lambda self: started.append(self), raising=False)
    monkeypatch.setattr(device, "close", lambda self: self in started and started.remove(self))
    monkeypatch.setattr(
        device,
        "free_memory",
        lambda self: FreeMemory(
            num_bytes=1 << 30 if len(started) == 1 else 0, shared_with_host=True
        ),
    )
    assert_true_times(profile := profile_of(device))
    assert "did not fit beside the backend (the weights need" in " ".join(profile.notes())
    assert rows(profile.steps[0])["rope"].speedup == pytest.approx(1) and not started
