"""Only a model's first start needs torch, and the later ones give the same bits."""

import json
import pickle
import subprocess
import sys

import pytest

from conformance_tests.kit.models.recipes import ALL_RECIPES, RECIPES
from fd_backends.models.checkpoints.config import read_config
from fd_backends.models.families import fd_backends_get_models
from fd_backends.models.families.llama import Llama
from fd_backends.support.disk_cache import DiskCache
from tests.levels import CI

PROGRAM = """
import json, sys
from fd_backends import LLM, SamplingParams

with LLM(sys.argv[1], backend="cpu", hf_overrides={"rope_theta": float(sys.argv[2])}) as llm:
    [output] = llm.generate("the cat sat", SamplingParams(temperature=0, max_tokens=4, logprobs=0))
print(json.dumps(["torch" in sys.modules, output.outputs[0].cumulative_logprob]))
"""


@CI
def test_second_start_imports_no_torch_and_gives_the_same_bits(model, tmp_path, monkeypatch):
    def start(theta):
        command = [sys.executable, "-c", PROGRAM, model.folder, str(theta)]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    imports_torch, logprobs = zip(*map(start, (500, 500, 900)), strict=True)
    assert imports_torch == (True, False, True)
    assert logprobs[0] == logprobs[1] != logprobs[2]


def test_every_family_can_be_stored():
    for recipe in ALL_RECIPES.values():
        config = read_config(recipe.config, fd_backends_get_models())
        stored = pickle.dumps(config)
        assert pickle.loads(stored).decoder == config.decoder
        assert b"torch" not in stored and b"transformers" not in stored


class Plugged(Llama):
    """A family from outside the project."""


@pytest.mark.parametrize(
    ("family", "is_imported", "is_cached"),
    [(Llama(), False, True), (Llama(), True, False), (Plugged(), False, False)],
)
def test_code_that_may_be_anyones_is_always_run(monkeypatch, family, is_imported, is_cached):
    raw, asked = RECIPES["llama"].config, []
    config = read_config(raw, {"LlamaForCausalLM": family})
    monkeypatch.setattr(DiskCache, "get", lambda self, key, compute: asked.append(key) or config)
    if not is_imported:
        monkeypatch.delitem(sys.modules, "transformers.configuration_utils")
    monkeypatch.setattr("fd_backends.models.checkpoints.config._read", lambda *_: config)
    assert read_config(raw, {"LlamaForCausalLM": family}).family is family
    assert bool(asked) == is_cached
