"""Models with experts: their checkpoints, their configs, and reports of their routing."""

import json
import logging
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from conformance_tests.kit.models.recipes import MOE_RECIPES, RECIPES
from fd_backends import EngineOptions, InvalidRequestError, ModelError, SamplingParams
from fd_backends.contract import ModelSpec, Rank, RunnerOptions
from fd_backends.models.checkpoints.config import read_config
from fd_backends.models.checkpoints.opening import open_checkpoint
from fd_backends.models.checkpoints.sources import describe_weights
from fd_backends.models.families import fd_backends_get_models
from fd_backends.ops import NumpyOps
from fd_backends.ops.torch import experts as torch_experts
from fd_backends.runner import OpsRunner
from fd_backends.runner.weight_memory import weight_bytes, working_bytes
from fd_backends.workbench.comparing import profile_ops
from fd_backends.workbench.steps import Workload
from tests.levels import FULL_SUITES
from tests.models.checkpoints.test_checkpoints import PROMPT, scores
from tests.models.comparing import scored_by_transformers


def with_weights(model, folder, weights, **config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(model.config | config))
    save_file(
        {n: np.ascontiguousarray(w) for n, w in weights.items()}, folder / "model.safetensors"
    )
    return folder


@pytest.mark.parametrize("name", MOE_RECIPES)
def test_each_way_in_which_transformers_hands_weights_over_is_read(
    make_llm, models, tmp_path, name
):
    model = models[MOE_RECIPES[name]]
    trained = transformers.AutoModelForCausalLM.from_pretrained(model.folder, dtype="float32")
    expected = scored_by_transformers(trained, PROMPT)
    for original in (True, False):
        trained.save_pretrained(folder := tmp_path / str(original), save_original_format=original)
        assert scores(make_llm(folder)) == pytest.approx(expected, abs=2e-4)
    llm = make_llm(model.folder, load_format="dummy")
    llm.update_weights(trained.state_dict())
    assert scores(llm) == pytest.approx(expected, abs=2e-4)


def in_paddles_format(weights, *, fused, label_u16):
    out = {}
    for name, weight in weights.items():
        is_linear = weight.ndim == 2 and "embed" not in name and "correction" not in name
        out[name.replace("model.", "ernie.")] = weight.T if is_linear else weight
    for joined, parts in (("qkv", ("q", "k", "v")), ("up_gate", ("gate", "up"))):
        for name in [name for name in out if f".{parts[0]}_proj." in name and fused]:
            pieces = [out.pop(name.replace(f".{parts[0]}_proj", f".{part}_proj")) for part in parts]
            out[name.replace(f".{parts[0]}_proj", f".{joined}_proj")] = np.concatenate(pieces, -1)
    return {name: w.view(np.uint16) if label_u16 else w for name, w in out.items()}


@pytest.mark.parametrize(("fused", "label_u16"), [(True, True), (False, False)])
@pytest.mark.parametrize(
    "recipe", [RECIPES["ernie4.5"], MOE_RECIPES["ernie4.5-moe"]], ids=["dense", "moe"]
)
def test_a_paddle_checkpoint_gives_the_same_bits(
    make_llm, models, tmp_path, recipe, fused, label_u16
):
    model = models[recipe]
    weights = load_file(model.folder / "model.safetensors")
    weights.setdefault("lm_head.weight", weights["model.embed_tokens.weight"])
    stored = in_paddles_format(weights, fused=fused, label_u16=label_u16)
    assert ("ernie.layers.1.self_attn.qkv_proj.bias" in stored) == fused
    notes = {"moe_gate": "topk", "moe_capacity": [64] * 3} if "moe" in recipe.name else {}
    folder = with_weights(model, tmp_path / "paddle", stored, **notes)
    expected = scores(make_llm(model.folder))
    assert scores(make_llm(folder)) == expected
    (llm := make_llm(model.folder, load_format="dummy")).update_weights(folder)
    assert scores(llm) == expected


@FULL_SUITES
def test_ranks_share_a_paddle_checkpoint(make_llm, models, tmp_path):
    model = models[MOE_RECIPES["ernie4.5-moe"]]
    stored = in_paddles_format(
        load_file(model.folder / "model.safetensors"), fused=True, label_u16=True
    )
    folder = with_weights(model, tmp_path / "paddle", stored)
    sharded = make_llm(folder, backend="torch-cpu", tensor_parallel_size=2)
    assert scores(sharded) == pytest.approx(scores(make_llm(model.folder)), abs=2e-4)


def test_nan_that_is_labelled_u16_is_refused_in_an_update(make_llm, models, tmp_path):
    model = models[RECIPES["ernie4.5"]]
    weights = load_file(model.folder / "model.safetensors")
    weights["model.norm.weight"][3] = np.nan
    stored = in_paddles_format(weights, fused=True, label_u16=True)
    with pytest.raises(ModelError, match=r"ernie\.norm\.weight holds NaN"):
        make_llm(model.folder).update_weights(with_weights(model, tmp_path / "nan", stored))


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("ernie4.5-moe", "model.mtp_block.0.mlp.up_proj.weight"),
        ("glm4.5", "model.layers.3.eh_proj.weight"),
    ],
)
def test_multi_token_prediction_weights_are_skipped_aloud(
    make_llm, models, tmp_path, caplog, name, extra
):
    model = models[MOE_RECIPES[name]]
    weights = load_file(model.folder / "model.safetensors") | {extra: np.ones((2, 2), np.float32)}
    folder = with_weights(model, tmp_path / "mtp", weights, num_nextn_predict_layers=1)
    with caplog.at_level(logging.WARNING):
        assert scores(make_llm(folder)) == scores(make_llm(model.folder))
    [message] = caplog.messages
    assert message.startswith(f"skipping 1 multi-token-prediction weights, such as {extra}")


EXPERT = "model.layers.2.mlp.experts.5.up_proj.weight"
FUSED = "model.layers.2.mlp.experts.gate_up_proj"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({EXPERT: None}, f"lacks the weights {EXPERT} .* may also be stored in {FUSED}"),
        ({FUSED: np.ones((8, 48, 64), np.float32)}, f"no place for the weights {FUSED}"),
        (
            {EXPERT: None, FUSED: np.ones((8, 64, 48), np.float32)},
            rf"{FUSED} has the shape .*48, 64",
        ),
        ({"model.layers.3.eh_proj.weight": np.ones(2, np.float32)}, "no place for the weights"),
    ],
    ids=["missing", "twice", "transposed", "another layer"],
)
def test_a_bad_expert_is_named(make_llm, models, changes, cause):
    model = models[MOE_RECIPES["qwen3-moe"]]
    weights = load_file(model.folder / "model.safetensors") | changes
    with pytest.raises(ModelError, match=cause):
        make_llm(model.folder).update_weights({n: w for n, w in weights.items() if w is not None})


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("mixtral", {"num_experts_per_tok": 5}, "to 5 experts, but it can choose from 4"),
        ("mixtral", {"num_experts_per_tok": 0}, "to 0 experts"),
        ("mixtral", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("glm4.5", {"n_group": 5}, "best 2 of 5 groups of experts, which 12"),
        ("glm4.5", {"num_experts_per_tok": 7}, "can choose from 6"),
        ("qwen3-moe", {"moe_intermediate_size": 0}, "moe_intermediate_size=0"),
        ("qwen3-moe", {"use_qk_norm": False}, "use_qk_norm=false"),
        ("qwen3-moe", {"shared_expert_intermediate_size": 8}, "shared_expert_intermediate_size=8"),
        ("ernie4.5-moe", {"moe_gate": "round_robin"}, "moe_gate='round_robin'"),
        ("granite-moe", {"logits_scaling": 0.0}, "logits_scaling=0"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(name, changes, cause):
    with pytest.raises(ModelError, match=cause):
        read_config(MOE_RECIPES[name].config | changes, fd_backends_get_models())


def test_memory_estimates_count_every_expert_and_each_ranks_share(models):
    model = models[MOE_RECIPES["qwen3-moe"]]
    stored = load_file(model.folder / "model.safetensors")
    on_every_rank = sum(
        w.size for n, w in stored.items() if w.ndim == 1 or n.endswith("gate.weight")
    )
    total = sum(weight.size for weight in stored.values())

    def decoder(**changes):
        return read_config(model.config | changes, fd_backends_get_models()).decoder

    for ranks in (1, 2):
        config = read_config(model.config, fd_backends_get_models())
        sources = describe_weights(
            config.decoder, open_checkpoint(config, None), Rank(size=ranks), None
        )
        needed = weight_bytes(NumpyOps(), "float32", sources)
        assert needed == 4 * (on_every_rank + (total - on_every_rank) // ranks)
    spec = ModelSpec(folder=model.folder, config=model.config)
    few, many = (working_bytes(NumpyOps(), decoder(num_experts_per_tok=k), spec) for k in (1, 8))
    assert many - few >= 7 * spec.max_num_batched_tokens * (2 * 24 + 64) * 4


@pytest.mark.parametrize("rows", [1, 3, 50])
def test_torchs_tiles_equal_its_grouped_product(rows):
    random = torch.Generator().manual_seed(rows)
    x, gate_up, down = (torch.randn(s, generator=random) for s in ((rows, 8), (7, 8, 8), (7, 8, 4)))
    ids = torch.rand(rows, 5, generator=random).argsort()[:, :2].int() + 1
    gate_up[[0, 6]] = torch.nan
    projections = (
        SimpleNamespace(values=one, bias=torch.randn(one.shape[:2], generator=random))
        for one in (gate_up, down)
    )
    arguments = x, ids, *projections, lambda both: both[:, :4] * both[:, 4:]
    assert torch_experts.has_grouped_product(down)
    tiled = torch_experts.run_in_tiles(*arguments, torch.float32)
    torch.testing.assert_close(tiled, torch_experts.run_grouped(*arguments), atol=1e-4, rtol=1e-5)


def test_the_workbench_times_the_experts(models):
    folder, workload = (
        models[MOE_RECIPES["qwen2-moe"]].folder,
        Workload(sequences=2, context=5, prefill=9),
    )
    profile, _ = profile_ops(str(folder), EngineOptions(backend="cpu"), workload, 1)
    rows = {timing.label: timing for timing in profile.steps[-1].ops}
    assert rows["apply_experts"].shape == "9 x 2 of 6 x 64 x 20"
    assert {"select_experts", "add_weighted"} <= rows.keys()


def routed(llm, prompt, **asked):
    params = SamplingParams(**{"temperature": 0, "return_routed_experts": True} | asked)
    return llm.generate([prompt], params)[0]


def test_routed_experts_cover_every_input_token_and_change_no_result(make_llm, models):
    model = models[MOE_RECIPES["qwen3-moe"]]
    llm, asked = make_llm(model.folder), {"max_tokens": 6, "logprobs": 1, "ignore_eos": True}
    [plain] = routed(llm, PROMPT, **asked, return_routed_experts=False).outputs
    result = routed(llm, PROMPT, **asked)
    [output] = result.outputs
    assert (plain.routed_experts, plain.logprobs) == (None, output.logprobs)
    assert (result.num_cached_tokens, output.routed_experts.dtype) == (32, np.uint8)
    expected = model.routing(PROMPT + output.token_ids[:-1]).ids
    np.testing.assert_array_equal(np.sort(output.routed_experts[:, [0, 2]]), expected)
    assert not output.routed_experts[:, 1].any()


@pytest.mark.parametrize("length", [1, 17, 32, 40])
@pytest.mark.parametrize("prompt_logprobs", [None, 0])
def test_a_prompt_that_is_only_scored_has_its_experts_cached_or_not(
    make_llm, models, length, prompt_logprobs
):
    model = models[MOE_RECIPES["mixtral"]]
    llm, expected = make_llm(model.folder, max_num_batched_tokens=9), model.routing(PROMPT).ids
    for _ in range(2):
        [output] = routed(
            llm, PROMPT[:length], max_tokens=0, prompt_logprobs=prompt_logprobs
        ).outputs
        np.testing.assert_array_equal(np.sort(output.routed_experts), expected[: length - 1])


def test_routed_experts_are_those_of_the_present_weights(make_llm, models):
    recipe = MOE_RECIPES["mixtral"]
    llm, other = make_llm(models[recipe].folder), models[recipe.retrained()]
    routed(llm, PROMPT, max_tokens=1)
    llm.update_weights(other.folder)
    [output] = routed(llm, PROMPT, max_tokens=1).outputs
    np.testing.assert_array_equal(np.sort(output.routed_experts), other.routing(PROMPT).ids)


def test_asking_a_dense_model_or_for_too_many_is_refused(llm, make_llm, models):
    with pytest.raises(
        InvalidRequestError, match="return_routed_experts: the model has no experts"
    ):
        routed(llm, PROMPT)
    folder, longer = models[MOE_RECIPES["mixtral"]].folder, {"max_position_embeddings": 50_000}
    with pytest.raises(InvalidRequestError, match="could return 2,623,930,368 ids"):
        routed(make_llm(folder, hf_overrides=longer), PROMPT, n=16384, max_tokens=39_999)


def test_outputs_with_experts_can_be_compared(make_llm, models):
    llm = make_llm(models[MOE_RECIPES["mixtral"]].folder)
    first, again, other = (
        routed(llm, ids, max_tokens=0).outputs[0] for ids in (PROMPT, PROMPT, PROMPT[::-1])
    )
    assert first == again and first != other and not first != again  # noqa: SIM202


def test_more_than_256_experts_keep_their_ids(make_llm, models):
    recipe = MOE_RECIPES["qwen3-moe"].with_one_sparse_layer()
    model = models[recipe.but("of-300", num_experts=300, moe_intermediate_size=2)]
    ids = routed(make_llm(model.folder), PROMPT, max_tokens=1).outputs[0].routed_experts
    np.testing.assert_array_equal(np.sort(ids), model.routing(PROMPT).ids)
    assert ids.max() > 255


@pytest.mark.parametrize("eager", [False, True])
def test_graphs_that_do_not_promise_to_refresh_the_ids_report_none(models, eager):
    class WithGraphs(NumpyOps):
        def make_graphs(self, *_):
            raise AssertionError("loading makes no graphs")

    model = models[MOE_RECIPES["mixtral"]]
    runner = OpsRunner(WithGraphs(), RunnerOptions(dtype="float32", enforce_eager=eager))
    info = runner.load_model(ModelSpec(folder=model.folder, config=model.config))
    assert (info.experts and info.experts.num_experts) == (4 if eager else None)
