"""The benchmarks' own logic. Nothing here is timed."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import accuracy, chart, host, peers
from benchmarks.gpu.summary import to_markdown
from benchmarks.peer_results import PeerRate, PeerResults


def test_the_host_benchmark_decodes_every_sequence_in_each_variant(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "SEQUENCES", 3)
    monkeypatch.setattr(host, "STEPS", 24)
    with host.idle_llm(tmp_path) as llm:
        for sampling in host.VARIANTS.values():  # It raises if a sequence has ended.
            assert len(host.step_seconds(llm, stream=True, **sampling)) == 4


def test_the_decode_ceiling_counts_the_weights_that_a_step_reads():
    # Llama-3.1-8B has 8.03e9 weights, and a step reads just a row of the 0.525e9 in its embedding.
    table = to_markdown({"decode": 100, "bytes_per_second": 100 * 2 * (8.03e9 - 0.525e9)})
    share = float(table.splitlines()[2].split("|")[3].split("%")[0])
    assert 100 <= share < 102  # The rest is the KV cache.


def test_the_ceiling_of_a_model_with_experts_counts_only_its_active_weights():
    # Qwen3-30B-A3B has 3.35e9 active weights, of which 0.311e9 are its embedding.
    table = to_markdown({"moe_decode": 100, "bytes_per_second": 100 * 2 * (3.35e9 - 0.311e9)})
    [row] = [line for line in table.splitlines() if "30B-A3B" in line]
    assert 100 <= float(row.split("|")[3].split("%")[0]) < 101


def test_the_chart_and_the_pages_show_the_committed_results():
    for path, content in chart.published_files().items():
        assert path.read_text(encoding="utf-8") == content, f"`make chart` updates {path}"


def test_the_divergence_is_from_the_reference_and_leaves_out_the_first_position():
    reference, other = np.log([[0.9, 0.1], [0.5, 0.5]]), np.log([[0.1, 0.9], [0.2, 0.8]]) + 3
    assert accuracy.mean_divergence(reference, other) == pytest.approx(np.log(0.5 / 0.4))


class SteadyContender:
    def __init__(self, peer, setting, rate):
        self.peer, self.setting = peer, setting
        self.rate = lambda work: rate
        self.next_token = lambda prompt: 7
        self.peak_bytes = lambda: rate * 1e7


def test_the_peers_benchmark_saves_each_peers_best_setting_for_the_chart(tmp_path, monkeypatch):
    sizes = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    (tmp_path / "config.json").write_text(json.dumps(dict.fromkeys((*sizes, "vocab_size"), 2)))
    (tmp_path / "model.safetensors").write_bytes(bytes(64))
    contenders = [
        SteadyContender("ours", "cpu", 90),
        SteadyContender("llama.cpp", "f16", 60),
        SteadyContender("llama.cpp", "bf16", 55),
        SteadyContender("transformers", "float32", 20),
    ]
    monkeypatch.setattr(peers, "snapshot_download", lambda *_, **__: tmp_path)
    monkeypatch.setattr(peers, "_contenders", lambda *_: contenders)
    monkeypatch.setattr(peers, "metadata", SimpleNamespace(version=lambda name: "1.0"))
    monkeypatch.setattr("benchmarks.ceilings.bytes_per_second", lambda *_: 1e10)
    monkeypatch.setattr("benchmarks.ceilings.flops_per_second", lambda: 1e11)

    peers.main(output=tmp_path / "speed" / "cpu.json")

    results = PeerResults.read(tmp_path / "speed" / "cpu.json")
    best = PeerRate(tokens_per_second=60, ratio=1.5, setting="f16")
    assert results.workloads[0].peers["llama.cpp"] == best
    figures = chart.performance_figures(results)
    assert "| Prompt logprobs, 512 tokens | 90.0 | - | - | 20.0 | 4.50x |" in figures
    assert results.peak_megabytes["llama.cpp"] == (550, 600)
