import dataclasses
import hashlib
import importlib.metadata
import json
from pathlib import Path

import numpy as np
import pytest

import fd_backends
from conformance_tests.kit.models.recipes import MOE_RECIPES, RECIPES
from conformance_tests.reports.markdown import to_markdown
from conformance_tests.settings import Settings
from conformance_tests.supervisor import run_suite
from fd_backends import EngineOptions, ModelError, SamplingParams
from fd_backends.contract import RunnerOptions, WeightSource
from fd_backends.plugins import discover
from fd_backends.workbench.comparing import profile_ops
from fd_backends.workbench.steps import Workload
from tests.conformance.test_conformance_runs import assert_passed
from tests.conftest import ROOT
from tests.levels import QUICK_OR_WHOLE
from tests.surface.facts import breaks, current, documented, unrecorded
from tools.documented import SNAPSHOT

PLUGIN = Path(__file__).with_name("plugin_v1.py")
OPS_PLUGIN = Path(__file__).with_name("plugin_v1_ops.py")


def test_the_snapshot_still_holds_and_is_whole():
    released, now = json.loads(SNAPSHOT.read_text()), current()
    assert breaks(released, now) == []
    assert unrecorded(released, now) == [], "the docs show more: run `python -m tests.surface`"


def test_only_what_the_docs_show_is_guarded():
    surface = {
        "fd_backends.LLM.chat()": ["0:messages", "tools=None", "unheard_of=1"],
        "fd_backends.LLM.unheard_of()": [],
        "fd_backends.UnheardOf.chat()": [],
        "fd-backends serve": ["--max-num-seqs=None", "--unheard-of=None"],
        "POST /unheard_of": [],
        "POST /v1/responses": [],
    }
    assert documented(surface) == {
        "fd_backends.LLM.chat()": ["0:messages", "tools=None"],
        "fd-backends serve": ["--max-num-seqs=None"],
        "POST /v1/responses": [],
    }


def test_the_version_is_the_distributions_and_the_changelogs():
    assert fd_backends.__version__ == importlib.metadata.version("fd-backends")
    assert f"\n## {fd_backends.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()


@pytest.mark.parametrize(
    ("now", "found"),
    [
        (["0:a=1", "1:c=2", "b=0"], []),
        (["0:a", "b=0", "c"], ["f now requires c"]),
        (["0:a", "b=1"], ["f has lost b=0"]),
        (["0:c=1", "1:a=1", "b=0"], ["f has lost 0:a"]),
        (["0:a", "b=0", "abstract n"], ["f now requires abstract n"]),
        (None, ["f is gone"]),
    ],
)
def test_only_optional_additions_are_no_break(now, found):
    assert breaks({"f": ["0:a", "b=0", "abstract m"]}, {"f": now} if now else {}) == found


@pytest.fixture
def v1(install):
    assert (
        hashlib.sha256(PLUGIN.read_bytes()).hexdigest()[:32] == "badb0276da44ef8d7b2144817e432ec6"
    )
    install("v1", PLUGIN.read_text())


@QUICK_OR_WHOLE
def test_the_version_1_plugin_passes_the_suite(v1, quick):
    assert_passed(run_suite("v1", Settings(quick=quick)))


def test_its_subclass_and_hooks_work(v1, make_llm):
    hooks = {"logits_processors": ["v1_negated", ("v1_only", {"ids": [5, 6, 7]})]}
    params = SamplingParams(temperature=0, logprobs=-1, observers=["v1_seen"], **hooks)
    [output] = make_llm(backend="v1-torch", plugins=discover()).generate("a", params)[0].outputs
    least = [min([5, 6, 7], key=lambda id_: entry[id_].logprob) for entry in output.logprobs]
    assert output.token_ids == least == output.observations["v1_seen"]
    assert least == make_llm(plugins=discover()).generate("a", params)[0].outputs[0].token_ids


@pytest.fixture
def v1_ops(install):
    assert (
        hashlib.sha256(OPS_PLUGIN.read_bytes()).hexdigest()[:32]
        == "84fe844d86ba554dfb0fb54218ceb9e5"
    )
    install("v1_ops", OPS_PLUGIN.read_text())


@QUICK_OR_WHOLE
def test_the_strict_version_1_ops_pass_the_suite(v1_ops, quick):
    report = run_suite("v1-ops", Settings(quick=quick))
    assert_passed(report)
    assert report.implementations["float32"]["runner"].endswith(".OpsRunner")
    assert {"select_experts", "apply_experts", "scale_activations"} <= {*report.absent_ops()}
    assert "without activate, add_weighted, allocate_states" in to_markdown([report])
    [skipped] = [check for check in report.checks if check.name == "runner.moe_family[mixtral]"]
    assert skipped.outcome == "skipped" and "StrictOps lacks: load_router" in skipped.note


@pytest.mark.parametrize(
    ("recipe", "lacking"),
    [
        (MOE_RECIPES["glm4.5"], "load_router, select_experts, .*weighted"),
        (RECIPES["gemma3"], "scale_activations, activate, .*grouped_rms_norm"),
    ],
    ids=["glm4.5", "gemma3"],
)
def test_a_model_that_needs_new_ops_is_refused_or_runs_by_inheritance(
    v1, v1_ops, make_llm, models, recipe, lacking
):
    model, params = models[recipe], SamplingParams(temperature=0)
    with pytest.raises(ModelError, match=f"StrictOps lacks: {lacking}"):
        make_llm(model.folder, backend="v1-ops", plugins=discover())
    inherited, native = (
        make_llm(model.folder, backend=name, plugins=discover()).generate("a", params)[0].outputs
        for name in ("v1-torch", "cpu")
    )
    assert inherited == native


def test_the_strict_ops_reject_what_version_1_did_not_have(v1_ops):
    ops = discover().backends["v1-ops"].create_runner(RunnerOptions(dtype="float32")).ops
    values = np.ones((2, 2), np.float32)
    source = WeightSource(
        name="w", role="linear", shape=(2, 2), format="float32", chunks=lambda: iter([values])
    )
    later = dataclasses.make_dataclass(
        "WeightSource", [("scales", object, None)], bases=(WeightSource,), frozen=True
    )
    fields = {field.name: getattr(source, field.name) for field in dataclasses.fields(source)}
    [x] = ops.upload([values])
    assert (
        ops.download([ops.linear(x, ops.load_weight(later(**fields)))])()[0].tolist()
        == [[2, 2]] * 2
    )
    for call in (
        lambda: ops.load_weight(later(**fields, scales=values)),
        lambda: ops.load_weight(dataclasses.replace(source, role="experts")),
        lambda: ops.load_weight(dataclasses.replace(source, format="int8")),
        lambda: ops.upload([values.astype(np.int8)]),
        lambda: ops.linear(values, ops.load_weight(source)),
    ):
        with pytest.raises(TypeError, match="version 1 does not know"):
            call()


@pytest.mark.parametrize(
    ("backend", "kernel"), [("v1-ops", "StrictOps"), ("v1-torch", "Subclass"), ("v1", "")]
)
def test_the_workbench_works_on_version_1_plugins(v1, v1_ops, model, backend, kernel):
    workload = Workload(sequences=2, context=5, prefill=9)
    profile, spans = profile_ops(str(model.folder), EngineOptions(backend=backend), workload, 1)
    rows = {timing.label: timing for timing in profile.steps[-1].ops}
    product = rows["linear (down)" if kernel else "the whole step"]
    assert product.kernel == kernel and product.speedup > 0 and product.share_of_ceiling > 0
    assert profile.has_ops == bool(kernel) and all(spans.values())
