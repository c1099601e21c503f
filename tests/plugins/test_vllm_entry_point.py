"""The vLLM plugin stays out of the way unless it is asked for. tests/vllm has the rest."""

import os
import subprocess
import sys

from tests.conftest import ROOT


def test_without_the_variable_it_imports_nothing_and_names_no_platform():
    script = (  # An editable install's finder imports these parts of importlib.
        "import sys, typing, os, importlib.machinery, importlib.util, __future__; "
        "before = {*sys.modules}; import fd_backends_vllm; "
        "print(fd_backends_vllm.find_platform(), {*sys.modules} - before)"
    )
    environment = {name: value for name, value in os.environ.items() if name != "FD_BACKEND"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=ROOT)
    assert output == b"None {'fd_backends_vllm'}\n"
