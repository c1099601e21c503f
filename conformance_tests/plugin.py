"""The suite's pytest plugin: its options, its fixtures, and which checks run on what."""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Generator, Hashable, Iterator
from pathlib import Path
from typing import Any, Final

import pytest

from conformance_tests.inventory import Inventory
from conformance_tests.kit.judge import Judge, Violation
from conformance_tests.kit.models.checkpoints import Model, Models
from conformance_tests.kit.models.given import GivenModel
from conformance_tests.kit.references.shadow import Shadow
from conformance_tests.kit.scripts.play_and_shrink import find_basic_fault
from conformance_tests.kit.subject import Subject
from conformance_tests.kit.tolerances import TOLERANCES
from conformance_tests.recorder import Recorder, check_name
from conformance_tests.reports.format import TIERS
from conformance_tests.settings import DEFAULT_TIMEOUT, Settings, selects
from fd_backends.contract import (
    Backend,
    ConfigError,
    FDBackendsError,
    Feature,
    MissingOpsError,
    ModelRunner,
    RunnerOptions,
)
from fd_backends.distributed.sharded import create_runner
from fd_backends.kernels.table import trusting_self_tests
from fd_backends.plugins import Plugins, discover
from fd_backends.plugins.selection import check_devices, choose_backend, choose_block_size
from fd_backends.support.host import used_share_of_memory_maps

_PLUGINS: Final = pytest.StashKey[Plugins]()
_BACKENDS: Final = pytest.StashKey[dict[str, tuple[Backend, list[str]]]]()
_DETAILS: Final = pytest.StashKey[dict[str, tuple[int, dict[str, Inventory]]]]()
"""By backend, the block size to check, and what it is made of in each dtype."""
_SETTINGS: Final = pytest.StashKey[Settings]()
_RECORDER: Final = pytest.StashKey[Recorder]()
_BASIC_FAULTS: Final = pytest.StashKey[dict[tuple[str, str], Violation | None]]()
"""By backend and dtype, what the simplest scripts showed after the first failure."""
_PASSED_SELF_TESTS: Final = pytest.StashKey[dict[str, set[Hashable]]]()
_RANK_KEEPER: Final = pytest.StashKey[ModelRunner[Any]]()
"""While this runner is open, the processes of the second ranks stay for the next check."""
_OTHER_FILES: Final = "*"
_FILE_ORDER: Final = (
    "test_model_ops", "test_table_ops", "test_sampling_ops", "test_kernels", "test_schedules",
    "test_models", "test_sampling", "test_same_bits", "test_generation", "test_guided",
    "test_updates", "test_plugin", "test_experts", "test_quantized", "test_speculation",
    _OTHER_FILES, "test_sizes", "test_memory",
)  # fmt: skip
"""Within a tier, the simplest checks come first, so that the first failure is near its cause."""


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add the suite's options to pytest's command line."""
    add = parser.getgroup("fd-backends conformance").addoption
    add("--backend", action="append", default=[], help="the backend to check; may be repeated")
    add("--dtype", action="append", default=[], help="by default, each that it declares")
    add("--emulate", action="store_true", help="run its code without its chip")
    add("--device", type=int, default=0, help="which of its devices")
    add("--tensor-parallel-size", type=int, default=1, help="shard each model over this many")
    add("--block-size", type=int, help="by default, the backend's own")
    add("--model", help="a checkpoint, or only its config, to check as well")
    add("--check", action="append", default=[], help="run only this check, or this tier")
    add("--quick", action="store_true", help="leave out the checks of size and the soak")
    add("--thorough", action="store_true", help="a 128k context, real layers and a long soak")
    add(
        "--check-timeout",
        type=float,
        default=DEFAULT_TIMEOUT,
        help="seconds without progress until a check has hung",
    )
    # Private to the supervisor: a file for the results, and leaving out the checks begun in it.
    add("--events", type=Path, help=argparse.SUPPRESS)
    add("--resume", action="store_true", help=argparse.SUPPRESS)


def pytest_configure(config: pytest.Config) -> None:
    """Register the suite's markers."""
    config.addinivalue_line("markers", "size: a check of size or a soak, which --quick leaves out")
    config.addinivalue_line("markers", "thorough: a check that runs only with --thorough")


def pytest_sessionstart(session: pytest.Session) -> None:
    """Find the backends and dtypes to check, and start recording results."""
    config, option = session.config, session.config.option
    if not option.backend:
        raise pytest.UsageError("name the backend to check with --backend")
    if option.quick and option.thorough:
        raise pytest.UsageError("give either --quick or --thorough")
    settings = config.stash[_SETTINGS] = Settings(
        dtypes=tuple(option.dtype),
        emulate=option.emulate,
        device=option.device,
        ranks=option.tensor_parallel_size,
        block_size=option.block_size,
        model=option.model,
        checks=tuple(option.check),
        quick=option.quick,
        thorough=option.thorough,
        timeout=option.check_timeout,
    )
    recorder = config.stash[_RECORDER] = Recorder(settings, option.events, resume=option.resume)
    config.pluginmanager.register(recorder)
    plugins = config.stash[_PLUGINS] = discover()
    backends = config.stash[_BACKENDS] = {}
    config.stash[_DETAILS] = {}
    config.stash[_BASIC_FAULTS] = {}
    try:
        for name in option.backend:
            backend, found = choose_backend(plugins, name, emulate=settings.emulate)
            check_devices(backend, found, settings.device, settings.ranks)
            backends[name] = backend, _dtypes(backend, settings)
            on_its_chip = plugins.backends[backend.name].capabilities.features
            recorder.note_not_emulated(on_its_chip - backend.capabilities.features)
            block_size = choose_block_size(backend, settings.block_size)
            device = found.devices[settings.device]
            device += f", {settings.ranks} ranks" * (settings.ranks > 1)
            made_of = recorder.describe(
                name, backend, device, backends[name][1], block_size, plugins.models
            )
            config.stash[_DETAILS][name] = block_size, made_of
            if settings.ranks > 1:  # While one runner is open, the ranks' processes stay.
                options = RunnerOptions(dtype=backends[name][1][0], device=settings.device)
                config.add_cleanup(create_runner(backend, options, settings.ranks).close)
    except FDBackendsError as error:
        recorder.give_up(str(error))
    except pytest.exit.Exception:
        raise
    except Exception as error:
        recorder.give_up(f"starting the backend raised {error!r}")


def _dtypes(backend: Backend, settings: Settings) -> list[str]:
    declared = backend.capabilities.dtypes
    for dtype in (dtypes := [*dict.fromkeys(settings.dtypes or declared)]):
        if dtype not in declared or dtype not in TOLERANCES:
            raise ConfigError(
                f"cannot check {dtype}: {backend.name} declares {', '.join(declared)}, "
                f"and the suite knows {', '.join(TOLERANCES)}"
            )
    return dtypes


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Run each check once for each backend and dtype."""
    if "subject" in metafunc.fixturenames:
        pairs = [
            (name, dtype)
            for name, (_, dtypes) in metafunc.config.stash[_BACKENDS].items()
            for dtype in dtypes
        ]
        metafunc.parametrize(
            "subject", pairs, indirect=True, ids=[f"{name}/{dtype}" for name, dtype in pairs]
        )


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Keep the checks that were asked for, and put them in the order in which they run."""
    settings = config.stash[_SETTINGS]
    names = {item: check_name(item) for item in items}

    def place(item: pytest.Item) -> tuple[int, int]:
        """Tests from outside the suite, which pytest may have collected too, come last."""
        tier, file = item.path.parent.name, item.path.stem
        if not item.path.is_relative_to(Path(__file__).parent):
            return len(TIERS), 0
        return TIERS.index(tier), _FILE_ORDER.index(file if file in _FILE_ORDER else _OTHER_FILES)

    def why_left_out(item: pytest.Item) -> str | None:
        if not settings.model and "given_model" in getattr(item, "fixturenames", ()):
            return "needs --model"
        if not settings.thorough and item.get_closest_marker("thorough"):
            return "needs --thorough"
        if settings.quick and (item.get_closest_marker("size") or item.path.parent.name == "ranks"):
            return "is left out by --quick"
        return None

    asked = set() if settings.checks else set(items)
    for pattern in settings.checks:
        if not (named := [item for item in items if selects(pattern, names[item])]):
            raise pytest.UsageError(f"there is no check or tier named {pattern!r}")
        if all(map(why_left_out, named)):
            raise pytest.UsageError(f"the check {pattern!r} {why_left_out(named[0])}")
        asked.update(named)
    items[:] = [one for one in sorted(items, key=place) if one in asked and not why_left_out(one)]


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item: Any, nextitem: Any) -> Generator[None, Any, Any]:
    """Under the supervisor, a process that would fail later checks makes way for a new one.

    After one fault, CUDA and its like fail every later call. A compiler such as XLA keeps each
    program mapped, and the suite's shapes need more programs than one process may map.
    """
    config, recorder = item.config, item.config.stash[_RECORDER]
    if not config.option.resume or not hasattr(item, "callspec"):
        return (yield)

    def device_works() -> bool:
        with tempfile.TemporaryDirectory() as folder:
            name, dtype = item.callspec.params["subject"]
            return _subject(config, name, dtype, Models(Path(folder))).works()

    if recorder.follows_a_fault():  # If even a new process fails the test, it tells nothing.
        recorder.notices_faults = device_works()
    result = yield
    if recorder.notices_faults and recorder.has_failed(item) and not device_works():
        recorder.leave_after_fault()
    if nextitem and used_share_of_memory_maps() > 0.5 and not item.session.shouldfail:
        recorder.make_way(item.session)
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup() -> Generator[None, Any, Any]:
    """A check is also skipped if one of its fixtures needs ops which the backend lacks."""
    try:
        return (yield)
    except MissingOpsError as error:
        pytest.skip(str(error))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: Any) -> Generator[None, Any, Any]:
    """A fault that even the simplest scripts show is the best hint for any wrong result.

    A check that needs ops which the backend lacks is skipped, with their names.
    """
    try:
        result = yield
        if subject := item.funcargs.get("subject"):
            for runner in subject.runners if subject.ranks == 1 else ():  # Ranks may be closed.
                subject.watch_graphs(runner)
    except MissingOpsError as error:
        pytest.skip(str(error))
    except Violation as violation:
        subject, known = item.funcargs["subject"], item.config.stash[_BASIC_FAULTS]
        if item.path.parent.name not in ("ops", "ranks") and not violation.hint:
            if (key := (subject.name, subject.dtype)) not in known:
                known[key] = find_basic_fault(subject)
            if basic := known[key]:
                violation.hint, violation.op = basic.hint, violation.op or basic.op
        raise
    return result


@pytest.fixture(scope="session")
def models(tmp_path_factory: pytest.TempPathFactory) -> Models:
    """The tiny checkpoints, each of which is built once in a run."""
    return Models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def given_model(
    pytestconfig: pytest.Config, tmp_path_factory: pytest.TempPathFactory
) -> GivenModel:
    """The model that `--model` names."""
    families, root = pytestconfig.stash[_PLUGINS].models, tmp_path_factory.mktemp("given")
    with pytestconfig.stash[_RECORDER].unwatched():  # A slow download is not the backend's hang.
        return GivenModel(pytestconfig.option.model, families, root)


@pytest.fixture(scope="session")
def real_model(pytestconfig: pytest.Config, given_model: GivenModel) -> Model:
    """Its published checkpoint."""
    if not given_model.has_weights:
        pytest.skip("--model has no weights, so only its shrunk config is checked")
    with pytestconfig.stash[_RECORDER].unwatched():
        return given_model.published


@pytest.fixture
def subject(request: pytest.FixtureRequest, models: Models) -> Iterator[Subject]:
    """The backend under test, in one dtype. What it has opened is closed after each check."""
    name, dtype = request.param
    made = _subject(request.config, name, dtype, models)
    passed = request.config.stash.setdefault(_PASSED_SELF_TESTS, {}).setdefault(name, set())
    # The check of declared kernels starts up as an engine does. The others repeat no self-test.
    with (
        made.cleanup,
        trusting_self_tests(set() if request.path.stem == "test_kernels" else passed),
    ):
        yield made


def _subject(config: pytest.Config, name: str, dtype: str, models: Models) -> Subject:
    stash = config.stash
    block_size, made_of = stash[_DETAILS][name]
    return Subject(
        block_size=block_size,
        kernels=made_of[dtype].kernels,
        architectures=made_of[dtype].architectures,
        name=name,
        backend=stash[_BACKENDS][name][0],
        dtype=dtype,
        device=stash[_SETTINGS].device,
        ranks=stash[_SETTINGS].ranks,
        emulate=stash[_SETTINGS].emulate,
        plugins=stash[_PLUGINS],
        models=models,
        thorough=stash[_SETTINGS].thorough,
        judge=Judge(stash[_RECORDER].note_progress),
    )


@pytest.fixture
def sharded(subject: Subject, pytestconfig: pytest.Config) -> Subject:
    """The subject on at least two ranks. The check skips if this machine cannot give it two."""
    if subject.ranks > 1:
        return subject
    subject.require(Feature.TENSOR_PARALLEL)
    try:
        check_devices(subject.backend, subject.backend.probe(), subject.device, 2)
    except ConfigError as error:
        pytest.skip(f"there is no device for a second rank: {error}")
    subject.ranks, stash = 2, pytestconfig.stash
    options = RunnerOptions(dtype=subject.dtype, device=subject.device)
    keeper = create_runner(subject.backend, options, subject.ranks)
    if _RANK_KEEPER in stash:
        stash[_RANK_KEEPER].close()
    else:
        pytestconfig.add_cleanup(lambda: stash[_RANK_KEEPER].close())
    stash[_RANK_KEEPER] = keeper
    return subject


@pytest.fixture
def judge(subject: Subject) -> Judge:
    """What a check makes its comparisons through."""
    return subject.judge


@pytest.fixture
def shadow(subject: Subject) -> Shadow:
    """The backend's ops beside their NumPy definition."""
    return subject.shadow()
