import subprocess
import sys

import psutil
import pytest

from conformance_tests.kit.references.replies import own_logprobs
from conformance_tests.kit.scripts.driver import Driver
from conformance_tests.kit.scripts.script import Seq
from fd_backends import SamplingParams, UnsupportedError
from fd_backends.contract import Feature, RunnerOptions
from fd_backends.ops import usable_cpus
from fd_backends.runner import OpsRunner
from fd_backends.sampling import Edits, Processor

FRAMEWORKS = ("torch", "paddle", "triton", "jax", "tensorflow", "xgrammar", "transformers")
IMPORT = """
import sys
from importlib.metadata import EntryPoint
EntryPoint("", sys.argv[1], "").load().fd_backends_get_backends()
print("\\nloaded:", *(name for name in sys.argv[2:] if name in sys.modules))
"""


def test_entry_module_is_light(subject, judge):
    """Importing the entry module and listing its backends loads no framework."""
    entry = subject.plugins.entry_points[subject.name]
    judge.scenario = f"in a new process, import {entry} and call fd_backends_get_backends"
    run = subprocess.run(
        [sys.executable, "-c", IMPORT, entry, *FRAMEWORKS],
        capture_output=True,
        text=True,
        check=False,
    )
    judge.require(run.returncode == 0, "the import", "success", run.stderr[-400:])
    judge.equal(
        "the frameworks loaded",
        run.stdout.rpartition("\nloaded:")[2].partition("\n")[0].split(),
        [],
    )


def test_undeclared_is_refused(subject, judge):
    """Only known features are declared, and an undeclared one raises `UnsupportedError`."""
    capabilities = subject.backend.capabilities
    judge.equal(
        "the features that the suite cannot verify",
        sorted(set(capabilities.features) - set(Feature)),
        [],
    )
    asks = [
        {"dtype": dtype}
        for dtype in ("float32", "bfloat16", "float16", "int8")
        if dtype not in capabilities.dtypes
    ]
    for feature, ask in (
        (Feature.OVERLAP, {"async_scheduling": True}),
        (Feature.NUM_THREADS, {"num_threads": 1}),
    ):
        asks += [] if subject.declares(feature) else [ask]
    if not (subject.declares(Feature.BATCH_INVARIANT) or subject.declares(Feature.DETERMINISTIC)):
        asks.append({"deterministic": True})
    if not subject.declares(Feature.TENSOR_PARALLEL):
        asks.append({"tensor_parallel_size": 2})
    for ask in asks:
        judge.scenario = f"LLM(**{ask})"
        with judge.refusal("LLM", UnsupportedError, next(iter(ask))):
            subject.llm(**ask)


class Counting(Processor):
    """Fixes the tokens, so that logprobs can be compared where bits may differ."""

    def edits(self, sequence):
        return Edits(allow=[len(sequence.output_token_ids)])


def threads_started(subject, num_threads):
    """How many threads this process gains while a new runner loads a model and runs a step."""
    process, script = psutil.Process(), [[Seq("A", 20)[:]]]
    before = process.num_threads()
    options = RunnerOptions(dtype=subject.dtype, device=subject.device, num_threads=num_threads)
    subject.cleanup.callback((runner := subject.backend.create_runner(options)).close)
    driver = Driver(subject, subject.model, script, runner=runner, warm_up=False)
    driver.step(batch := driver.batch(script[0]), driver.greedy_plan(batch))
    return max(0, process.num_threads() - before)


def require_more_threads(subject):
    """Skip the check unless `num_threads` is seen to change the number of threads."""
    many = usable_cpus() + 2  # A pool that the whole process shares has to grow for so many.
    subject.judge.scenario = f"a runner with 1 thread, and one with {many}"
    if threads_started(subject, 1) >= threads_started(subject, many):
        pytest.skip(
            f"the results were right, but num_threads={many} started no more threads than 1"
        )


@pytest.mark.parametrize(
    ("feature", "settings"),
    [
        (Feature.NUM_THREADS, {"num_threads": (1, 3)}),
        (Feature.OVERLAP, {"async_scheduling": (False, True)}),
        (Feature.GRAPHS, {"enforce_eager": (True, False)}),
    ],
    ids=["num_threads", "overlap", "graphs"],
)
def test_declared_option(subject, judge, feature, settings):
    """A declared feature's option works and changes no result: no bit, if batch invariant."""
    subject.require(feature)
    if feature == Feature.GRAPHS:
        subject.require_graphs()
    [(option, values)], invariant = settings.items(), subject.ask_for_invariance()
    judge.scenario = f"three requests, with {option} set to {values[0]} and to {values[1]}"
    prompts = [Seq(name, length).tokens for name, length in (("A", 70), ("B", 3), ("C", 20))]
    params = SamplingParams(max_tokens=12, logits_processors=[Counting()], logprobs=0)
    runs = []
    for value in values:
        outputs = [
            result.outputs[0] for result in subject.llm(**{option: value}).generate(prompts, params)
        ]
        judge.equal("the tokens", [output.token_ids for output in outputs], [list(range(12))] * 3)
        runs.append([own_logprobs(output.logprobs, output.token_ids) for output in outputs])
    if feature == Feature.GRAPHS and isinstance(subject.runners[-1], OpsRunner):
        replayed = [runner.graph_replays > 0 for runner in subject.runners[-2:]]
        judge.equal("whether steps were replayed, with and without it", replayed, [False, True])
    if invariant:
        judge.same_bits("the logprobs", *runs)
    else:
        judge.close("the logprobs", *runs, 2 * subject.limit(subject.model))
    if feature == Feature.GRAPHS:
        subject.watch_graphs(subject.runners[-1])
        subject.require_replays()
    elif feature == Feature.NUM_THREADS:
        require_more_threads(subject)
