"""`bench --ops`: its counts of work, its timing on a device with a known clock, and its files."""

import itertools
import json
import re
from xml.etree import ElementTree

import pytest

from conformance_tests.kit.models.recipes import RECIPES, RECURRENT_RECIPES
from fd_backends import EngineOptions
from fd_backends.ops import NumpyOps
from fd_backends.plugins import Plugins
from fd_backends.workbench import page
from fd_backends.workbench.comparing import profile_ops
from fd_backends.workbench.steps import Workload
from tests.kernels.paged_vendor import Paged, Vendor

SIZES = ("--rounds", 1, "--sequences", 3, "--context", 20, "--prefill", 12)
WORKLOAD = Workload(sequences=3, context=20, prefill=12)


def profile_of(ops, model):
    plugins = Plugins(backends={"mine": Vendor("mine", ops)})
    return profile_ops(
        str(model.folder), EngineOptions(backend="mine"), WORKLOAD, 1, plugins=plugins
    )[0]


def rows(step):
    return {timing.label: timing for timing in step.ops}


def test_work_is_counted_from_the_models_shapes(models):
    """Two layers, a hidden size of 64, an MLP of 104, and 4 query and 1 key head of 32."""
    _, decode, prefill = profile_of(NumpyOps, models[RECIPES["mistral"]]).steps
    down, head = rows(prefill)["linear (down)"], rows(prefill)["logits"]
    assert (down.calls, down.shape, down.flops) == (2, "12 x 104 x 64", 2 * 2 * 12 * 104 * 64)
    assert down.bytes == 2 * (2 * 104 * 64 + 4 * 12 * (104 + 64))  # Its weights are float16.
    assert (head.shape, head.flops) == ("1 x 64 x 331", 2 * 64 * 331)
    pairs = sum(min(position + 1, 11) for position in range(12))  # Its window is 11.
    assert rows(prefill)["attention"].flops == 2 * 4 * pairs * 4 * 32
    queries_and_results, written, read = 2 * 4, 2, 2 * 11
    assert (
        rows(decode)["attention"].bytes == 2 * 3 * (queries_and_results + written + read) * 32 * 4
    )
    assert rows(decode)["gated_silu"].bytes == 2 * 3 * 3 * 104 * 4
    assert rows(decode)["draw"].bytes == 3 * 331 * 4
    assert set(rows(decode)) == {
        *(f"linear ({weight})" for weight in ("qkv", "output", "gate_up", "down")),
        *("upload_step", "embed", "rope_angles", "add_rms_norm", "rope", "attention", "gated_silu"),
        *("take_rows", "logits", "edit_logits", "draw", "logprobs"),
    }


def test_each_step_names_the_kernel_that_ran(models):
    profile = profile_of(Paged, models[RECIPES["llama"].with_heads(4, 2, 64)])
    assert [rows(step)["attention"].kernel for step in profile.steps] == [
        "paged_decode",
        "paged_decode",
        "NumpyOps, outside the limits of paged_decode",
    ]


def test_a_fused_op_is_compared_with_the_ops_that_it_replaces(model):
    class Fused(NumpyOps):
        def rope_attention(self, *args):
            return super().rope_attention(*args)

    found = rows((profile := profile_of(Fused, model)).steps[0])
    assert profile.unseen["rope"] == "they are part of rope_attention"
    assert found["rope_attention"].portable_seconds > 0 and not {"rope", "attention"} & found.keys()


def test_recurrent_layers_are_timed(models):
    profile = profile_of(NumpyOps, models[RECURRENT_RECIPES["qwen3.5"]])
    for step in profile.steps:
        assert rows(step)["gated_delta_rule"].calls == rows(step)["causal_conv"].calls > 0


def test_the_ops_that_have_no_row_are_named_with_the_reason(model):
    class Mine(NumpyOps):
        def make_graphs(self, *args):
            raise AssertionError

    profile = profile_of(Mine, model)
    assert not profile.unseen.keys() & {one.op for step in profile.steps for one in step.ops}
    assert "all_reduce" not in profile.unseen  # It has none.
    notes = profile.notes()
    assert any("no call of them" in note and "apply_experts" in note for note in notes)
    assert any("graphs would hide" in note and note.endswith(": make_graphs.") for note in notes)


def test_the_command_writes_json_a_page_and_a_trace(cli, model, tmp_path):
    files = ("--report", "ops.json", "--html", "ops.html", "--trace", "trace.json")
    status, shown, _ = cli(
        "bench", "--ops", "--backend", "cpu", "--model", model.folder, *SIZES, *files
    )
    report = json.loads((tmp_path / "ops.json").read_text())
    assert status == 0 and report["portable"] == "TorchOps on cpu"
    assert shown.splitlines()[-1].startswith(f"Most to gain: {report['most_to_gain']['op']}.")

    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {e["args"]["name"]: e["tid"] for e in events if e["name"] == "thread_name"}
    plots = re.findall(r"<svg.*?</svg>", (tmp_path / "ops.html").read_text(), re.DOTALL)
    for step, plot in zip(report["steps"], plots, strict=True):
        assert sum(op["share_of_step"] for op in step["ops"]) == pytest.approx(1)
        calls = [e for e in events if e["ph"] == "X" and e["tid"] == tracks[step["name"]]]
        assert len(calls) == sum(op["calls"] for op in step["ops"])
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(calls))
        assert {call["args"]["kernel"] for call in calls} == {"CpuOps"}

        dots = {
            g.findtext("text"): g.find("circle") for g in ElementTree.fromstring(plot).iter("g")
        }
        ops = {
            op["op"] + f" ({op['weight']})" * bool(op["weight"]): op
            for op in step["ops"]
            if op["flops_per_second"]
        }
        assert dots.keys() == ops.keys()
        for a, b in itertools.permutations(ops, 2):
            if ops[a]["flops"] / ops[a]["seconds"] > ops[b]["flops"] / ops[b]["seconds"]:
                assert float(dots[a].get("cy")) <= float(dots[b].get("cy"))
            if ops[a]["flops"] / ops[a]["bytes"] > ops[b]["flops"] / ops[b]["bytes"]:
                assert float(dots[a].get("cx")) >= float(dots[b].get("cx"))


def test_the_page_keeps_text_as_text_and_loads_nothing(model, tmp_path):
    (folder := tmp_path / "<script>x").symlink_to(model.folder)
    html = page.to_html(profile_of(NumpyOps, type(model)("named", folder)))
    assert "&lt;script&gt;x" in html and not re.search(r"<script|src=|href=|url\(", html)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--trace", "t.json"], "need --ops"),
        (["--ops", "--new-tokens", "3"], "--new-tokens is not for it"),
        (["--ops", "--html", "missing/x.html"], "cannot write missing/x.html"),
        (["--ops", "--prefill", "3000"], "need 3000 positions, and max_model_len is 2048"),
        (
            ["--ops", "--max-num-seqs", "2"],
            "max_num_seqs=2 is too small for these steps, which need 16",
        ),
        (["--ops", "--tensor-parallel-size", "2"], "times one device"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused(cli, model, arguments, cause):
    status, _, errors = cli("bench", "--model", model.folder, *arguments)
    assert status == 1 and cause in errors
