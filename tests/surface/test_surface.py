import hashlib
import json
from pathlib import Path

import pytest

from conformance_tests.settings import Settings
from conformance_tests.supervisor import run_suite
from fd_backends import SamplingParams
from fd_backends.plugins import discover
from tests.surface.facts import SNAPSHOT, breaks, current
from tests.test_conformance_runs import assert_passed

PLUGIN = Path(__file__).with_name("plugin_v1.py")


def test_the_snapshot_still_holds_and_is_whole():
    released, now = json.loads(SNAPSHOT.read_text()), current()
    assert breaks(released, now) == []
    assert now == released, "the public surface has grown: run `python -m tests.surface`"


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


def test_the_version_1_plugin_passes_the_suite(v1):
    assert_passed(run_suite("v1", Settings()))


def test_its_subclass_and_hooks_work(v1, make_llm):
    hooks = {"logits_processors": ["v1_negated", ("v1_only", {"ids": [5, 6, 7]})]}
    params = SamplingParams(temperature=0, logprobs=-1, observers=["v1_seen"], **hooks)
    [output] = make_llm(backend="v1-torch", plugins=discover()).generate("a", params)[0].outputs
    least = [min([5, 6, 7], key=lambda id_: entry[id_].logprob) for entry in output.logprobs]
    assert output.token_ids == least == output.observations["v1_seen"]
    assert least == make_llm(plugins=discover()).generate("a", params)[0].outputs[0].token_ids
