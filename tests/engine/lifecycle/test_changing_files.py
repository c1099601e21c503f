"""A trainer changes a folder, or presses Ctrl-C, while the engine reads its weights."""

import asyncio
import dataclasses
import os
import shutil
import signal
import sys
import threading

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from conformance_tests.kit.models.recipes import RECIPES
from fd_backends import AsyncLLM, LoraAdapter, ModelError
from fd_backends.contract import weight_files
from fd_backends.engine import Engine, EngineOptions
from fd_backends.support.folder_version import FolderVersion
from fd_backends.support.tensor_files import TensorFiles
from tests.engine.lora.test_lora import trained
from tests.levels import CI
from tests.models.checkpoints.test_checkpoints import scores


def replace(path, source):
    os.replace(shutil.copy(source, path.with_name("new")), path)


def rewrite(path, source):
    """In place, with the same size and the same time."""
    before = path.stat()
    with path.open("r+b") as file:
        file.write(source.read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "replace": replace,
    "rewrite": rewrite,
    "truncate": lambda path, source: os.truncate(path, 100),
    "delete": lambda path, source: path.unlink(),
}


@pytest.fixture
def before_read(monkeypatch):
    """Runs an action before the read of a tensor that has this number."""
    read = TensorFiles.read

    def arrange(number, action):
        reads = iter(range(sys.maxsize))

        def counted(*arguments):
            if next(reads) == number:
                action()
            return read(*arguments)

        monkeypatch.setattr(TensorFiles, "read", counted)

    return arrange


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("moment", [3, 21, 35], ids=["checking", "between", "loading"])
def test_an_update_whose_file_changes_leaves_the_old_weights(
    llm, model, other, edited, before_read, change, moment
):
    old, path = scores(llm), edited(other) / "model.safetensors"
    before_read(moment, lambda: CHANGES[change](path, model.folder / path.name))
    with pytest.raises(ModelError, match="changed while"):
        llm.update_weights(path.parent)
    assert (scores(llm), llm.weight_version) == (old, "0")


@pytest.mark.parametrize("change", CHANGES)
def test_a_start_whose_file_changes_is_refused(make_llm, other, edited, before_read, change):
    path = edited() / "model.safetensors"
    before_read(5, lambda: CHANGES[change](path, other.folder / path.name))
    with pytest.raises(ModelError, match="changed while"):
        make_llm(path.parent)


def test_a_start_whose_config_changes_is_refused(make_llm, edited, before_read):
    folder = edited()
    before_read(5, lambda: (folder / "config.json").write_text("{}"))
    with pytest.raises(ModelError, match=r"config\.json changed while"):
        make_llm(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "adapter/adapter_config.json"])
def test_an_adapter_or_its_base_may_not_change(make_llm, model, edited, before_read, name):
    llm = make_llm(folder := edited())
    trained(model).save_pretrained(folder / "adapter")
    old = scores(llm)
    before_read(40 if name.startswith("model") else 2, lambda: replace(*[folder / name] * 2))
    with pytest.raises(ModelError, match="changed while"):
        llm.update_weights(folder / "adapter")
    assert scores(llm) == old


def test_an_adapter_may_be_saved_beside_its_base(make_llm, model, edited):
    llm, adapted = make_llm(folder := edited()), trained(model)
    adapted.save_pretrained(folder)
    llm.update_weights(LoraAdapter.from_folder(folder))
    assert scores(llm) == scores(make_llm(lora_adapter=folder)) != scores(make_llm())


@pytest.mark.parametrize(
    "change",
    [lambda path: path.chmod(0o400), lambda path: os.link(path, path.with_name("backup"))],
    ids=["chmod", "link"],
)
def test_a_base_may_get_another_mode_or_link(make_llm, model, edited, change):
    llm = make_llm(folder := edited())
    trained(model).save_pretrained(adapter := folder / "adapter")
    change(folder / "model.safetensors")
    llm.update_weights(adapter)
    assert scores(llm) == scores(make_llm(lora_adapter=adapter))


def test_a_base_that_was_rewritten_with_its_old_time_is_refused(make_llm, model, other, edited):
    llm = make_llm(folder := edited())
    trained(model).save_pretrained(folder / "adapter")
    rewrite(folder / "model.safetensors", other.folder / "model.safetensors")
    with pytest.raises(ModelError, match="have changed since they were loaded"):
        llm.update_weights(folder / "adapter")


def test_a_small_adapter_is_refused_on_the_folder_of_its_merge(make_llm, model, tmp_path):
    adapted = trained(model, step=1e-3)
    adapted.save_pretrained(tmp_path / "adapter")
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    trained(model, seed=1, step=1e-3).save_pretrained(tmp_path / "next")
    (llm := make_llm()).update_weights(tmp_path / "merged")
    with pytest.raises(ModelError, match="would count twice"):
        llm.update_weights(tmp_path / "adapter")
    llm.update_weights(tmp_path / "next")
    assert scores(llm) == scores(make_llm(tmp_path / "merged", lora_adapter=tmp_path / "next"))


def test_a_folder_in_which_only_an_adapter_is_new_is_refused(make_llm, model, edited):
    llm = make_llm(folder := edited())
    trained(model).save_pretrained(folder)
    with pytest.raises(ModelError, match="only the adapter is new"):
        llm.update_weights(folder)
    assert llm.weight_version == "0"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who writes a file")
def test_a_file_that_is_half_rewritten_is_refused(llm, other, edited):
    path = edited() / "model.safetensors"
    with path.open("r+b", buffering=0) as file:
        file.write((other.folder / path.name).read_bytes()[:100_000])
        with pytest.raises(ModelError, match="is open for writing"):
            llm.update_weights(path.parent)


@pytest.mark.parametrize("takes_turns", [False, True], ids=["one folder", "two folders"])
def test_shards_of_two_saves_are_refused_until_all_are_new(
    make_llm, models, edited, monkeypatch, takes_turns
):
    monkeypatch.setattr("fd_backends.support.folder_version._QUIET_SECONDS", 0)
    new = models[dataclasses.replace(RECIPES["llama3"].but("reseeded"), seed="new")].folder
    llm = make_llm(folder := edited(models[RECIPES["llama3"]]))
    if takes_turns:
        llm.update_weights(models[RECIPES["llama3"]].folder)
    old = scores(llm)
    for number, path in enumerate(weight_files(folder)):
        if number:
            with pytest.raises(ModelError, match="mixes two checkpoints"):
                llm.update_weights(folder)
            assert scores(llm) == old
        replace(path, new / path.name)
    llm.update_weights(folder)
    assert scores(llm) == scores(make_llm(new)) != old


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who writes a file")
def test_a_folder_whose_next_shard_is_being_saved_is_refused(make_llm, models, edited, monkeypatch):
    monkeypatch.setattr("fd_backends.support.folder_version._QUIET_SECONDS", 0)
    llm = make_llm((sharded := models[RECIPES["llama3"]]).folder)
    FolderVersion(folder := edited(sharded))  # It waits for the clock's next tick.
    weight_files(folder)[0].touch()
    with (folder / ".tmpA1b2C3").open("wb"), pytest.raises(ModelError, match="open for writing"):
        llm.update_weights(folder)


@CI
def test_ranks_load_the_version_that_was_checked(make_llm, other, edited, monkeypatch):
    llm, folder = make_llm(backend="torch-cpu", tensor_parallel_size=2), edited(other)
    monkeypatch.setattr(llm.engine.runner, "check_weights", lambda _: shutil.rmtree(folder))
    llm.update_weights(folder)
    assert scores(llm) == pytest.approx(scores(make_llm(other.folder)), abs=1e-4)


def test_after_ctrl_c_the_trainers_tensors_are_no_longer_read(llm, make_llm, other, monkeypatch):
    tensors, runner = load_file(other.folder / "model.safetensors"), llm.engine.runner
    update, overwritten = runner.update_weights, threading.Event()

    def interrupted(weights):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        overwritten.wait(0.1)
        update(weights)

    monkeypatch.setattr(runner, "update_weights", interrupted)
    with pytest.raises(KeyboardInterrupt):
        llm.update_weights(tensors)
    tensors["model.norm.weight"][:] = 0
    overwritten.set()
    assert (scores(llm), llm.weight_version) == (scores(make_llm(other.folder)), "1")


def test_a_cancelled_task_outlasts_the_reading_of_its_tensors(model, other, monkeypatch):
    tensors, began = load_file(other.folder / "model.safetensors"), threading.Event()
    may_go_on = threading.Event()

    async def main():
        async with AsyncLLM(model.folder, backend="cpu") as llm:
            update = llm.engine.runner.update_weights
            monkeypatch.setattr(
                llm.engine.runner,
                "update_weights",
                lambda weights: (began.set(), may_go_on.wait(), update(weights)),
            )
            task = asyncio.create_task(llm.update_weights(tensors))
            await asyncio.to_thread(began.wait)
            task.cancel()
            has_ended, _ = await asyncio.wait([task], timeout=0.05)
            may_go_on.set()
            with pytest.raises(asyncio.CancelledError):
                await task
            return bool(has_ended), llm.weight_version

    assert asyncio.run(main()) == (False, "1")


def test_ctrl_c_cannot_part_an_engines_weights_from_their_version(model, other, monkeypatch):
    engine = Engine(model.folder, EngineOptions(backend="cpu"))
    update = engine.runner.update_weights
    monkeypatch.setattr(
        engine.runner, "update_weights", lambda w: (update(w), signal.raise_signal(signal.SIGINT))
    )
    with pytest.raises(KeyboardInterrupt):
        engine.update_weights(other.folder, version="new")
    assert (engine.weight_version, engine.hold_reason) == ("new", None)
    engine.close()


@pytest.mark.parametrize(
    "at", [np.s_[1:3, :, :], np.s_[1:2, 2:4, :], np.s_[:, 1:3, 2:5], np.s_[2:2, :, :]], ids=str
)
def test_a_part_of_a_tensor_has_its_values(tmp_path, at):
    values = np.arange(72, dtype=np.float32).reshape(3, 4, 6)
    save_file({"a": np.ones(3, np.int8), "b": values}, tmp_path / "model.safetensors")
    np.testing.assert_array_equal(TensorFiles(FolderVersion(tmp_path)).read("b", at), values[at])
