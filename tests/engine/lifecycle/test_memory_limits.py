"""Weights that cannot fit are refused, and prefixes get the memory that they are worth."""

import math

import pytest
from safetensors.numpy import load_file

from fd_backends import ModelError, SamplingParams
from fd_backends.contract import FreeMemory, ModelSpec, Rank, RunnerOptions
from fd_backends.ops import NumpyOps, host_memory
from fd_backends.runner import OpsRunner
from fd_backends.support import host
from tests.models.checkpoints.test_checkpoints import scores


def count_values(model, dimensions=(1, 2)):
    tensors = load_file(model.folder / "model.safetensors").values()
    return sum(math.prod(tensor.shape) for tensor in tensors if tensor.ndim in dimensions)


@pytest.mark.parametrize(
    ("options", "value_bytes"),
    [
        ({"backend": "cpu"}, 4),
        ({"backend": "cpu", "load_format": "dummy"}, 2),
        ({"backend": "numpy", "load_format": "dummy"}, 4),
        ({"backend": "torch-cpu", "dtype": "bfloat16"}, 2),
    ],
)
def test_weights_beyond_free_memory_are_refused_unread(
    make_llm, model, edited, monkeypatch, options, value_bytes
):
    needed = value_bytes * count_values(model)
    monkeypatch.setattr(host_memory, "host_memory", lambda: (needed - 1, 2 * needed))
    monkeypatch.setattr("fd_backends.runner.weight_loader.load_weights", None)
    folder = edited(config={"torch_dtype": None, "dtype": "bfloat16"})
    with pytest.raises(ModelError, match=rf"\({needed:,} bytes\).*\({needed - 1:,} bytes\).*host"):
        make_llm(folder, **options)


@pytest.mark.parametrize("on_host", [False, True])
def test_ranks_share_a_host_but_not_a_device(model, on_host):
    class Full(NumpyOps):
        def join_ranks(self, rank):
            pass

        def free_memory(self):
            return FreeMemory(num_bytes=1, shared_with_host=on_host)

    runner = OpsRunner(Full(), RunnerOptions(dtype="float32", rank=Rank(index=1, size=2)))
    own = 4 * (count_values(model, [1]) + count_values(model, [2]) // 2)
    with pytest.raises(ModelError, match=rf"\({own * (1 + on_host):,} bytes\).* 2 ranks"):
        runner.load_model(ModelSpec(folder=model.folder, config=model.config))


def test_an_update_without_room_beside_the_old_weights_is_refused(llm, model, monkeypatch):
    before = scores(llm)
    monkeypatch.setattr(host_memory, "host_memory", lambda: (1, 2))
    with pytest.raises(ModelError, match=r"sleep\(level=2\)"):
        llm.update_weights(model.folder)
    assert (scores(llm), llm.weight_version) == (before, "0")


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "usage", "prefix"),
    [
        ("0::/job/step", "job", "memory.max", "memory.current", ""),
        (
            "4:memory:/job/step",
            "memory/job",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_",
        ),
    ],
)
def test_a_limit_on_an_enclosing_control_group_counts(
    monkeypatch, tmp_path, membership, folder, limit, usage, prefix
):
    (group := tmp_path / folder).mkdir(parents=True)
    (tmp_path / "membership").write_text(f"1:cpu:/\n{membership}\n")
    (group / limit).write_text("1000\n")
    (group / usage).write_text("700\n")
    (group / "memory.stat").write_text(f"{prefix}active_file 100\n{prefix}inactive_file 50\n")
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "membership")
    assert host.host_memory() == (450, 1000)


@pytest.mark.parametrize(("num_chats", "cached"), [(5, 48), (12, 0)])
def test_prefixes_take_a_sixteenth_of_the_hosts_free_memory(
    make_llm, monkeypatch, num_chats, cached
):
    """That is 15 blocks here, and each chat leaves 3."""
    free = FreeMemory(num_bytes=240 * 16 * 2 * 2 * 2 * 16 * 4, shared_with_host=True)
    monkeypatch.setattr(OpsRunner, "free_memory", lambda self: free)
    llm = make_llm(backend="numpy", max_num_seqs=1, max_model_len=200)
    chats = [[first] * 49 for first in range(num_chats)]
    for _ in range(3):
        results = [llm.generate([chat], SamplingParams(max_tokens=1))[0] for chat in chats]
    assert [result.num_cached_tokens for result in results] == [cached] * num_chats
