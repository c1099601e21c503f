"""What the engine adds around a runner's update. The conformance suite checks the runner's part."""

import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import paddle
import pytest
import torch
from safetensors.torch import load_file, save_file

from conformance_tests.engine.test_updates import results
from conformance_tests.kit.models.recipes import RECIPES
from fd_backends import EngineError, FDBackendsError, ModelError, SamplingParams, UnsupportedError
from fd_backends.contract import Capabilities
from fd_backends.plugins import Plugins
from fd_backends_cpu.plugin import CpuBackend
from tests.conftest import ROOT
from tests.levels import FULL_MODELS
from tests.scripted import joined
from tests.server.conftest import until

LONG = SamplingParams(max_tokens=300, seed=1, ignore_eos=True, logprobs=0)


def test_a_request_under_way_ends_on_the_weights_that_began_it(make_llm, other):
    llm, [old], [new] = (
        make_llm(),
        *(m.generate("a", LONG) for m in (make_llm(), make_llm(other.folder))),
    )
    first = next(stream := llm.stream("a", LONG))
    assert llm.update_weights(other.folder) == llm.weight_version == "1"
    [after] = llm.generate("a", LONG)
    assert (joined([first, *stream]).outputs, first.weight_version) == (old.outputs, "0")
    assert (after.outputs, after.weight_version, after.num_cached_tokens) == (new.outputs, "1", 0)
    assert old.outputs != new.outputs
    assert llm.update_weights(other.folder, version="step-7") == "step-7"
    assert llm.generate("a")[0].weight_version == "step-7"


def test_each_of_many_threads_results_comes_whole_from_the_version_it_names(make_llm, model, other):
    folders = [model.folder, other.folder]
    params = SamplingParams(max_tokens=20, n=2, seed=1, ignore_eos=True, prompt_logprobs=0)
    expected = [make_llm(folder).generate("the " * 20, params)[0] for folder in folders]
    llm, seen, done = make_llm(), [], threading.Event()

    def roll_out():
        while not done.is_set():
            seen.extend(llm.generate("the " * 20, params))

    with ThreadPoolExecutor(3) as pool:
        threads = [pool.submit(roll_out) for _ in range(3)]
        try:
            for number in range(1, 7):
                llm.update_weights(folders[number % 2])
                until(lambda: seen and seen[-1].weight_version == llm.weight_version)
        finally:
            done.set()
    assert [thread.result() for thread in threads] == [None] * 3
    for result in seen:
        right = expected[int(result.weight_version) % 2]
        assert (result.outputs, result.prompt_logprobs) == (right.outputs, right.prompt_logprobs)


@pytest.mark.parametrize(("mode", "reason"), [("wait", "length"), ("abort", "abort")])
def test_pause_ends_what_runs_and_holds_what_comes(llm, other, mode, reason):
    first = next(stream := llm.stream("a", LONG))
    llm.pause(mode)
    assert joined([first, *stream]).outputs[0].finish_reason == reason
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(llm.generate, "a")
        until(lambda: llm.engine.stats().num_waiting == 1)
        llm.update_weights(other.folder)
        assert not held.done() and llm.engine.stats().num_running == 0
        llm.resume()
        assert held.result(60)[0].weight_version == "1"


def test_a_thread_that_would_wait_for_itself_is_told_what_to_call(llm, model):
    before = results(llm)
    for hold, advice, release in (
        (llm.pause, "resume", llm.resume),
        (llm.sleep, "wake_up", llm.wake_up),
        (lambda: (llm.sleep(), llm.wake_up(["weights"])), "wake_up", llm.wake_up),
        (
            lambda: (llm.sleep(2), llm.wake_up()),
            "update_weights",
            lambda: llm.update_weights(model.folder),
        ),
    ):
        hold()
        with ThreadPoolExecutor(1) as pool:  # Another thread's call takes nothing over.
            assert pool.submit(llm.update_weights, {}).exception()
        with pytest.raises(EngineError, match=f"call {advice}"):
            llm.generate("a")
        release()
        assert results(llm) == before
    stats = llm.engine.stats()
    assert stats.num_free_blocks == stats.num_blocks


def test_a_trainers_tensors_are_taken_as_they_are(make_llm, models):
    tied = models[RECIPES["qwen2"]]
    stored = load_file(tied.folder / "model.safetensors")
    expected = results(make_llm(tied.folder))

    def through_one_buffer():
        buffer = torch.empty(1 << 16)
        for name, tensor in stored.items():
            yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)

    for weights in (
        stored | {"lm_head.weight": stored["model.embed_tokens.weight"]},
        [(name, torch.nn.Parameter(tensor.float())) for name, tensor in stored.items()],
        {name: tensor.t().contiguous().t() for name, tensor in stored.items()},
        through_one_buffer(),
        {n: paddle.to_tensor(t.float().numpy()).astype("bfloat16") for n, t in stored.items()},
    ):
        llm = make_llm(tied.folder, load_format="dummy")
        llm.update_weights(weights)
        assert results(llm) == expected


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda good: good | {NORM: good[NORM].double()}, f"{NORM} is torch.float64"),
        (lambda good: good | {NORM: np.ones(64, np.int8)}, f"{NORM} is int8"),
        (lambda good: good | {NORM: good[NORM][:3]}, f"{NORM} has the shape"),
        (lambda good: good | {NORM: [1.0] * 64}, f"{NORM} is a list"),
        (lambda good: good | {NORM: good[NORM].to("meta")}, f"{NORM} cannot be read"),
        (lambda good: [*good.items(), (NORM, good[NORM])], f"{NORM} is given twice"),
        (lambda good: [*good.values()], "pairs of a name and a tensor"),
        (lambda good: None, "a folder or named tensors"),
        (lambda good: "./no/such/folder", "is not a folder"),
    ],
)
def test_a_bad_update_is_named_and_disturbs_nothing(llm, other, change, cause):
    first = next(stream := llm.stream("a", LONG))
    with pytest.raises(ModelError, match=cause):
        llm.update_weights(change(load_file(other.folder / "model.safetensors")))
    assert llm.engine.stats().num_running == 1 and llm.weight_version == "0"
    assert joined([first, *stream]).outputs == llm.generate("a", LONG)[0].outputs


@pytest.mark.parametrize("from_folder", [False, True])
@pytest.mark.parametrize(
    ("value", "stored", "found"),
    [
        (np.nan, torch.bfloat16, "NaN"),
        (-np.inf, torch.float16, "infinity"),
        (
            -3.4e38,
            torch.float32,
            "a value of size 3.4e.38, which overflows to infinity in bfloat16",
        ),
    ],
)
def test_an_update_that_is_not_finite_is_refused(
    make_llm, other, tmp_path, monkeypatch, from_folder, value, stored, found
):
    monkeypatch.setattr("fd_backends.engine.lifecycle.finite_weights._CHUNK_VALUES", 3000)
    llm, name = make_llm(backend="torch-cpu", dtype="bfloat16"), "lm_head.weight"
    before, weights = results(llm), load_file(other.folder / "model.safetensors")
    weights[name] = weights[name].to(stored)
    weights[name][-1, -1] = value
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=f"{name} holds {found}"):
        llm.update_weights(tmp_path if from_folder else weights)
    assert (results(llm), llm.weight_version) == (before, "0")


def test_a_folder_of_another_model_is_refused(llm, other, edited):
    with pytest.raises(ModelError, match="rms_norm_eps"):
        llm.update_weights(edited(other, config={"rms_norm_eps": 0.5}))


def test_an_update_that_does_not_fit_gives_its_room_back(make_llm, other, monkeypatch):
    llm, loaded = make_llm(backend="torch-cpu"), []
    before, ops = results(llm), llm.engine._started.runner.ops
    load, allocate = ops.load_weight, ops.allocate_cache

    def load_until_full(source):
        if source.name == "final_norm":
            raise MemoryError
        loaded.append(weakref.ref((weight := load(source)).values))
        return weight

    def allocate_if_free(*arguments):
        assert loaded and not any(weight() is not None for weight in loaded)
        return allocate(*arguments)

    monkeypatch.setattr(ops, "load_weight", load_until_full)
    monkeypatch.setattr(ops, "allocate_cache", allocate_if_free)
    with pytest.raises(MemoryError):
        llm.update_weights(other.folder)
    assert (results(llm), llm.weight_version) == (before, "0")


def test_a_wake_up_that_fails_keeps_no_cache_and_can_be_repeated(llm):
    before, runner = results(llm), llm.engine._started.runner
    llm.sleep()
    with mock.patch.object(runner, "warm_up", side_effect=MemoryError), pytest.raises(MemoryError):
        llm.wake_up()
    assert not runner._caches
    with pytest.raises(EngineError, match="free some memory"):
        llm.generate("a")
    llm.wake_up()
    assert results(llm) == before


def test_a_counted_version_never_repeats_a_given_one(llm, other):
    names = [llm.update_weights(other.folder, version=name) for name in ("2", None, None)]
    assert names == ["2", "1", "3"]


@pytest.mark.parametrize(
    ("call", "argument", "field"),
    [("pause", "keep", "mode"), ("sleep", 3, "level"), ("wake_up", ["cache"], "tags")],
)
def test_a_bad_argument_holds_nothing(llm, call, argument, field):
    with pytest.raises(FDBackendsError, match=field):
        getattr(llm, call)(argument)
    assert llm.generate("a")[0].finished


def test_a_backend_without_the_feature_refuses(make_llm, other):
    backend = CpuBackend()
    backend.capabilities = Capabilities(interface_version=1, dtypes=("float32",))
    llm = make_llm(plugins=Plugins(backends={"cpu": backend}))
    for call in (lambda: llm.update_weights(other.folder), llm.sleep, llm.wake_up):
        with pytest.raises(UnsupportedError, match="weight_update"):
            call()


@FULL_MODELS
def test_the_example_learns_and_stays_on_policy():
    script = ROOT / "examples" / "policy_gradient.py"
    lines = subprocess.check_output([sys.executable, script, "cpu"], text=True).splitlines()[1:]
    versions, rewards, strays = zip(*(map(float, line.split()) for line in lines), strict=True)
    assert versions == tuple(range(20))
    assert rewards[0] < 0.2 and rewards[-1] > 0.7 and max(strays) < 1e-4
