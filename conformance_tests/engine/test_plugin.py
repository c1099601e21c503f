import subprocess
import sys

import pytest

from conformance_tests.kit.scripts.script import Seq
from fd_backends import SamplingParams, UnsupportedError
from fd_backends.contract import Feature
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
    if not subject.declares(feature):
        pytest.skip(f"{feature} is not declared")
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
        runs.append(
            [
                [entry[token].logprob for token, entry in enumerate(output.logprobs)]
                for output in outputs
            ]
        )
    if feature == Feature.GRAPHS and isinstance(subject.runners[-1], OpsRunner):
        replayed = [runner.graph_replays > 0 for runner in subject.runners[-2:]]
        judge.equal("whether steps were replayed, with and without it", replayed, [False, True])
    if invariant:
        judge.same_bits("the logprobs", *runs)
    else:
        judge.close("the logprobs", *runs, 2 * subject.limit(subject.model))
