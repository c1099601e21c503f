import os
import re
import signal
import threading

import numpy as np
import psutil
import pytest

from conformance_tests.kit.models.recipes import MOE_RECIPES, RECIPES
from conformance_tests.settings import Settings
from conformance_tests.supervisor import run_suite
from fd_backends import ConfigError, EngineError, EngineOptions, FDBackendsError, SamplingParams
from fd_backends.contract import Rank, RunnerOptions, StepResult
from fd_backends.distributed.sharded import ShardedRunner
from fd_backends.engine import Engine
from fd_backends.models.checkpoints.config import check_divisible, read_config
from fd_backends.models.checkpoints.formats import SafetensorsFiles
from fd_backends.models.checkpoints.opening import open_checkpoint
from fd_backends.models.checkpoints.sources import describe_weights
from fd_backends.models.families import fd_backends_get_models
from fd_backends.ops import NumpyOps
from fd_backends.runner.loaded_weights import load_weights
from fd_backends.support.folder_version import FolderVersion
from fd_backends.support.tensor_files import TensorFiles
from tests.conformance.test_conformance_runs import assert_passed
from tests.levels import CI, FULL_FAULTS, FULL_PADDLE, FULL_SUITES
from tests.listening import LOOPBACK, listening_addresses

LONG = SamplingParams(max_tokens=500, ignore_eos=True)
SHARDING_CHECKS = (
    "runner.family", "runner.moe_family", "runner.sampling", "engine.weight_update",
    "engine.speculation_with_state", "runner.rounded_weights",
)  # fmt: skip
# The tier `ranks` has two ranks in each backend's whole suite too, so one check of it will do.
ALL_SHARDED = ("runner", "engine", "ranks.sampling")


@pytest.mark.parametrize(
    ("backend", "checks"),
    [
        pytest.param("xpu", SHARDING_CHECKS, marks=CI, id="xpu"),
        pytest.param("torch-cpu", ALL_SHARDED, marks=FULL_SUITES, id="torch-cpu-whole"),
        pytest.param("xpu", ALL_SHARDED, marks=FULL_PADDLE, id="xpu-whole"),
    ],
)
def test_two_ranks_over_gloo_pass_the_suite(backend, checks):
    settings = Settings(ranks=2, emulate=backend == "xpu", dtypes=("float32",), checks=checks)
    report = run_suite(backend, settings)
    assert_passed(report)
    passed = {check.name for check in report.checks if check.outcome == "passed"}
    assert report.device.endswith(", 2 ranks")
    assert {"runner.family[glm4]", "runner.moe_family[glm4.5]", "engine.weight_update"} <= passed


@FULL_SUITES
def test_two_ranks_with_buckets_meet_no_new_shape(install):
    install("static_ranks", module="tests.distributed.static_ranks")
    checks = "runner.buckets", "engine.buckets", "engine.buckets_with_drafts", "ranks.sampling"
    report = run_suite("static-ranks", Settings(ranks=2, dtypes=("float32",), checks=checks))
    assert_passed(report)
    assert {check.outcome for check in report.checks} == {"passed"}


@pytest.mark.parametrize("name", ["llama", "glm4", "phi3", "granite-moe", "mixtral"])
def test_each_value_of_a_matrix_is_read_by_one_rank(models, name, monkeypatch):
    model, read = models[(RECIPES | MOE_RECIPES)[name]], SafetensorsFiles.read
    config = read_config(model.config, fd_backends_get_models())
    checkpoint = open_checkpoint(config, model.folder)
    reads = {
        name: np.zeros(shape)
        for name, shape in SafetensorsFiles(TensorFiles(FolderVersion(model.folder))).shapes.items()
    }
    shared = [
        counts for name, counts in reads.items() if not re.search(r"norm|router|gate\.", name)
    ]

    def counted(self, name, at):
        reads[name][at] += 1
        return read(self, name, at)

    monkeypatch.setattr(SafetensorsFiles, "read", counted)
    for index in range(2):
        rank = Rank(index=index, size=2)
        load_weights(NumpyOps(), describe_weights(config.decoder, checkpoint, rank, None))
        means = {counts.mean() for counts in shared}
        assert means == {(index + 1) / 2}
    assert all((counts == 1).all() for counts in shared)


@CI
@pytest.mark.parametrize(("backend", "emulate"), [("torch-cpu", False), ("xpu", True)])
def test_ranks_listen_only_on_the_loopback(make_llm, llm, monkeypatch, backend, emulate):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "trainers-network")
    two = make_llm(backend=backend, emulate=emulate, tensor_parallel_size=2)
    greedy = SamplingParams(max_tokens=4, temperature=0)
    actual, expected = (one.generate("the", greedy)[0].outputs[0].token_ids for one in (two, llm))
    assert actual == expected
    ranks = [psutil.Process(rank.pid) for rank in two.engine._started.runner._group._processes]
    assert set() < listening_addresses(ranks) <= LOOPBACK


@CI
def test_a_sharded_load_reports_the_progress_that_a_whole_one_does(model, plugins):
    def progress(ranks):
        options, seen = EngineOptions(backend="torch-cpu", tensor_parallel_size=ranks), []
        Engine(
            model.folder, options, plugins=plugins, on_progress=lambda *at: seen.append(at)
        ).close()
        return seen

    assert progress(2) == progress(1) != []


@pytest.fixture
def sharded(make_llm):
    llm = make_llm(backend="torch-cpu", tensor_parallel_size=2)
    return llm, llm.engine._started.runner._group


@CI
@pytest.mark.parametrize("victim", [pytest.param(0, marks=FULL_FAULTS), 1])
def test_a_rank_that_dies_in_a_collective_is_an_error_and_no_process_stays(sharded, victim):
    """Stopped first, so that the other rank is waiting for it when it dies."""
    llm, group = sharded
    next(stream := llm.stream("a", LONG))
    pid = group._processes[victim].pid
    os.kill(pid, signal.SIGSTOP)
    (killer := threading.Timer(0.3, os.kill, [pid, signal.SIGKILL])).start()
    with pytest.raises(EngineError, match=f"rank {victim} died, with status -9"):
        list(stream)
    killer.join()
    assert all(process.poll() is not None for process in group._processes)
    with pytest.raises(EngineError, match="must be made again"):
        llm.generate("a")


@FULL_FAULTS
def test_a_new_runner_gets_new_ranks_after_one_has_died_unnoticed(plugins):
    backend, options = plugins.backends["torch-cpu"], RunnerOptions(dtype="float32")
    old = ShardedRunner(backend, options, 2)
    old._group._processes[1].kill()
    old._group._processes[1].wait()
    assert old.failure == "rank 1 died, with status -9"
    new = ShardedRunner(backend, options, 2)
    assert "LlamaForCausalLM" in new.architectures and new.failure is None


@FULL_FAULTS
def test_ranks_that_disagree_on_a_token_are_an_error(sharded, monkeypatch):
    llm, group = sharded
    exchange = group._exchange

    def tampered(*args):
        if isinstance((answers := exchange(*args))[1], StepResult):
            answers[1].token_ids[:] += 1
        return answers

    monkeypatch.setattr(group, "_exchange", tampered)
    with pytest.raises(EngineError, match="rank 1 drew other tokens"):
        llm.generate("a")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tensor_parallel_size": 2}, "does not declare the feature 'tensor_parallel'"),
        (
            {"tensor_parallel_size": 2, "backend": "torch-cpu", "deterministic": True},
            "deterministic",
        ),
    ],
)
def test_what_cannot_be_sharded_is_refused(make_llm, options, cause):
    with pytest.raises(FDBackendsError, match=cause):
        make_llm(**options)


@pytest.mark.parametrize(
    ("ranks", "changes", "cause"),
    [(3, {}, "num_attention_heads"), (2, {"intermediate_size": 7}, "intermediate_size")],
)
def test_a_size_that_the_ranks_do_not_divide_is_named(model, ranks, changes, cause):
    with pytest.raises(ConfigError, match=cause):
        check_divisible(
            read_config(model.config | changes, fd_backends_get_models()).decoder, ranks
        )
