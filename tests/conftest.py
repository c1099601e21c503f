import contextlib
import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from conformance_tests.kit.models.checkpoints import Model, Models
from conformance_tests.kit.models.recipes import RECIPES
from conformance_tests.kit.models.tokenizer import TOKENIZER_SIZE, TOKENIZERS
from fd_backends import LLM, ModelError
from fd_backends.cli import main
from fd_backends.contract import weight_files
from fd_backends.engine import Engine
from fd_backends.engine.lifecycle.model_files import ModelFiles
from fd_backends.guided.masks import filling, guide
from fd_backends.plugins import discover
from fd_backends.support.host import collect_garbage_rarely
from tests.levels import CI, TIMEOUTS

ROOT = Path(__file__).parent.parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

collect_garbage_rarely()
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test on a published model needs the hub. Each level has a timeout of its own."""
    for item in items:
        if "smol" in item.fixturenames:
            item.add_marker(CI)
        if level := next(filter(item.get_closest_marker, TIMEOUTS), None):
            item.add_marker(pytest.mark.timeout(TIMEOUTS[level]))


@pytest.fixture(autouse=True)
def default_log_levels():
    """Importing Paddle changes the root's level, and a command changes ours."""
    logging.getLogger().setLevel(logging.WARNING)
    logging.getLogger("fd_backends").setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return Models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def model(models):
    return models[RECIPES["llama"]]


@pytest.fixture(scope="session", params=TOKENIZERS)
def either_model(request, models):
    """The tiny model with each kind of tokenizer. A module's `model` fixture may return it."""
    llama = RECIPES["llama"]
    return models[llama if request.param == "byte-level" else llama.with_sentencepiece()]


@pytest.fixture(scope="session")
def unpadded_model(models):
    """The tiny model without ids past its tokenizer's, which transformers draws and we never do."""
    return models[RECIPES["llama"].but("unpadded", vocab_size=TOKENIZER_SIZE)]


def downloaded(name):
    """The folder of a published model. The test is skipped if the hub cannot serve it."""
    try:
        files = ModelFiles(name, None)
        files.fetch_weights()
        weight_files(files.folder)  # A mirror may list weights that it does not hand over.
    except ModelError as error:
        pytest.skip(f"the hub cannot serve {name}: {error}")
    return files.folder


@pytest.fixture(scope="session")
def smol():
    return Model(SMOL, downloaded(SMOL), real=True)


@pytest.fixture(scope="session")
def plugins():
    return discover()


@pytest.fixture
def make_llm(model, plugins):
    with contextlib.ExitStack() as stack:

        def make(folder=model.folder, **options):
            return stack.enter_context(
                LLM(folder, **{"backend": "cpu", "plugins": plugins, "seed": 0} | options)
            )

        yield make


@pytest.fixture
def llm(make_llm):
    return make_llm()


@pytest.fixture
def prompts(monkeypatch):
    """The ids of each request that any engine has prepared."""
    found, prepare = [], Engine.prepare

    def recording(*arguments, **keywords):
        found.append((request := prepare(*arguments, **keywords)).prompt_token_ids)
        return request

    monkeypatch.setattr(Engine, "prepare", recording)
    return found


@pytest.fixture
def patient_masks(monkeypatch):
    """For a test that counts drafts, rows or steps under a grammar.

    On a busy machine a mask may be late, which costs a step, or slow, which stops drafts for the
    next 16 tokens. With this fixture none is either.
    """
    monkeypatch.setattr(filling, "_PATIENCE_SECONDS", 60)
    monkeypatch.setattr(guide, "_SLOW_SECONDS", 60)


@pytest.fixture
def edited(model, tmp_path):
    """A copy of a checkpoint, with changes to its JSON files. None removes a key."""

    def edit(source=model, **files):
        folder = Path(shutil.copytree(source.folder, tmp_path / "edited"))
        for name, changes in files.items():
            path = folder / f"{name}.json"
            content = json.loads(path.read_text()) | changes
            path.write_text(
                json.dumps({key: value for key, value in content.items() if value is not None})
            )
        return folder

    return edit


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes entry points, and modules for them, visible to this process and its children."""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(site), str(ROOT)]))
    names = []

    def add(name, source=None, module=None):
        if source is not None:
            (site / f"{name}.py").write_text(source)
        write_entry_point(site, name, module or name)
        names.append(name)

    yield add
    for name in names:
        sys.modules.pop(name, None)


def write_entry_point(site, name, module):
    (info := site / f"{name}-1.0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[fd_backends]\n{name} = {module}\n")


@pytest.fixture
def pip_install(tmp_path, monkeypatch):
    """Installs a distribution where only the processes that the test starts will find it."""

    def install(folder):
        command = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "-q",
            "--no-deps",
            "--no-compile",
            "--target",
            tmp_path / "site",
            folder,
        ]
        subprocess.run(command, check=True, capture_output=True)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
        return tmp_path / "site"

    return install


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs a command in this process, and returns its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["fd-backends", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        return exit_.value.code, *capsys.readouterr()

    return run
