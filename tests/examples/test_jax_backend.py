"""The example backend with static shapes, installed by pip and run in processes of its own."""

import json
import re
import shutil
import subprocess
import sys

import jsonschema
import numpy as np
import pytest

from conformance_tests.kit.references.oracle import log_softmax
from conformance_tests.settings import Settings
from conformance_tests.supervisor import run_suite
from tests.conformance.test_conformance_runs import assert_passed
from tests.conftest import ROOT
from tests.levels import CI, FULL_GPU, FULL_MODELS, FULL_SUITES

EXAMPLE = ROOT / "examples" / "jax_backend"
pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="JAX needs Python 3.11")

# It prints how many programs JAX compiled, and loaded from its cache, at start and while serving.
PROGRAM = """
import json, sys
from benchmarks.static_shapes import Compilations, serve_mixed
from fd_backends import LLM, GuidedDecodingParams, SamplingParams

model, schema = sys.argv[1], json.load(open("examples/city.schema.json"))
compilations = Compilations()
with LLM(model, backend="jax", max_num_batched_tokens=16, max_num_seqs=4) as llm:
    at_start = compilations.take()
    serve_mixed(llm, count=8, longest=24)
    llm.update_weights(model)
    guided = GuidedDecodingParams(json=schema)
    params = SamplingParams(temperature=0, max_tokens=60, prompt_logprobs=0, guided_decoding=guided)
    [result] = llm.generate("Describe the city of Paris, France as JSON.", params)
ids = result.prompt_token_ids
logprobs = [entry[id_].logprob for id_, entry in zip(ids[1:], result.prompt_logprobs[1:])]
print(json.dumps([at_start, compilations.take(), result.outputs[0].text, ids, logprobs]))
"""


@pytest.fixture
def installed(tmp_path, pip_install, monkeypatch):
    pip_install(shutil.copytree(EXAMPLE, tmp_path / "example"))
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "programs"))
    # Unoptimized programs compile seven times as quickly, and the suite needs thousands.
    flags = "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false"
    monkeypatch.setenv("XLA_FLAGS", flags)


def start_and_serve(model):
    output = subprocess.check_output([sys.executable, "-c", PROGRAM, str(model)], cwd=ROOT)
    return json.loads(output)


def test_it_imports_only_what_a_vendor_may_and_reads_no_private_name():
    code = "\n".join(path.read_text() for path in EXAMPLE.glob("fd_backends_jax/*.py"))
    modules = {*re.findall(r"(?:from|import) (fd_backends\b[.\w]*)", code)}
    assert modules == {f"fd_backends{name}" for name in ("", ".contract", ".ops", ".runner")}
    assert {*re.findall(r"\w+\._\w+", code)} == {"self._bits"}


@CI
def test_it_compiles_nothing_while_it_serves_nor_at_a_second_start(installed, model):
    (compiled, _), serving, *reply = start_and_serve(model.folder)
    assert compiled > 10 and serving == [0, 0]
    assert start_and_serve(model.folder) == [[0, compiled], [0, 0], *reply]


@CI
def test_it_passes_the_checks_of_static_shapes(installed):
    """The quick suite has too many shapes for this level."""
    checks = "runner.buckets[dense]", "runner.buckets[experts]", "engine.buckets"
    assert_passed(report := run_suite("jax", Settings(checks=checks)))
    assert [check.outcome for check in report.checks] == ["passed"] * 6
    assert {"jax", "fd-backends-jax"} <= report.versions.keys()


@FULL_SUITES
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_it_passes_the_suite(installed, dtype):
    assert_passed(run_suite("jax", Settings(dtypes=(dtype,), quick=dtype != "float32")))


@FULL_MODELS
def test_a_real_model_answers_under_a_schema_with_its_prompt_logprobs(installed, smol, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")  # At this size, unoptimized programs run too slowly.
    _, serving, text, ids, logprobs = start_and_serve(smol.folder)
    assert serving == [0, 0]
    schema = json.loads((ROOT / "examples" / "city.schema.json").read_text())
    jsonschema.validate(json.loads(text), schema)
    expected = log_softmax(smol.logits(ids))[range(len(ids) - 1), ids[1:]]
    np.testing.assert_allclose(logprobs, expected, atol=1e-3)


@FULL_GPU
def test_the_gpu_scripts_stage_can_be_rehearsed(installed, tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", tmp_path, "--emulate", "--stage=jax"]
    subprocess.run(command, cwd=ROOT, check=True)
    results = json.loads((tmp_path / "speed" / "gpu.json").read_text())
    assert results["stages"]["jax"]["outcome"] == "passed" and "decode_batch" in results["jax"]
