"""What reading a config imports."""

import subprocess
import sys

from tests.levels import CI

PROGRAM = """
import sys
from fd_backends import LLM

LLM(sys.argv[1], backend="cpu").close()
unneeded = {"transformers.activations", "torch.distributed.tensor", "sympy"} & sys.modules.keys()
assert not unneeded, unneeded

from transformers.utils import type_validators
from transformers.activations import ACT2FN

assert [*type_validators.ACT2FN] == [*ACT2FN] and "silu" in type_validators.ACT2FN
"""


@CI
def test_a_model_starts_without_the_modelling_code_which_still_imports_afterwards(model):
    command = [sys.executable, "-c", PROGRAM, model.folder]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
