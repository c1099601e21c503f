"""AutoRound's exports, with the options that version 0.16.1 writes."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from fd_backends import ModelError
from tests.models.checkpoints.test_checkpoints import scores

NOTES = {"autoround_version": "0.16.1", "block_name_to_quantize": "model.layers", "iters": 50}
OWN = NOTES | {"quant_method": "auto-round", "data_type": "int", "model_free": True}
SIZES = {"bits": 4, "group_size": 32, "sym": True}
FP8 = NOTES | {"bits": 8, "data_type": "fp", "sym": True, "fmt": "e4m3", "act_bits": 8}
BLOCK = FP8 | {"weight_block_size": [64, 64], "group_size": [64, 64], "act_dynamic": True}
Q, OUT = "model.layers.0.self_attn.o_proj", "model.layers.1.self_attn.o_proj"


def packed(codes, bits):
    """The last axis as one stream of bits, in int32."""
    stream = (codes.numpy()[..., None] >> np.arange(bits) & 1).reshape(len(codes), -1)
    return torch.from_numpy(np.packbits(stream, axis=-1, bitorder="little").view(np.int32))


def integers(layout, bits, group_size, sym):
    """The stored tensors of a random matrix of 64 by 64, and its values."""
    groups = torch.arange(64) // group_size
    shape = 64, int(groups[-1]) + 1
    codes, scales = torch.randint(2**bits, (64, 64)), (torch.rand(shape) / 2**bits).half()
    zeros = torch.full(shape, 2 ** (bits - 1)) if sym else torch.randint(1, 2**bits, shape)
    if layout == "awq":
        order = (torch.arange(8)[:, None] * 8 + torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])).flatten()
        stored = {"qweight": packed(codes[order].T, 4), "qzeros": packed(zeros[order].T, 4)}
    else:
        less = int(layout == "gptq")
        stored = {"qweight": packed(codes, bits).T, "qzeros": packed(zeros.T - less, bits)}
    return stored | {"scales": scales.T}, (codes - zeros[:, groups]) * scales[:, groups].float()


def floats(name, *shape):
    codes, scales = torch.randn(64, 64).to(torch.float8_e4m3fn), torch.rand(shape) / 4
    return {"weight": codes, name: scales}, codes.float() * scales.reshape(-1, 1)


def own(packing, **options):
    return OWN | SIZES | {"packing_format": packing} | options


MIXED = {OUT: {"bits": 8, "group_size": 48}, "lm_head": {"bits": 16, "data_type": "float"}}
EXPORTS = {
    "default": (own("auto_round:auto_gptq"), [(integers, "gptq", 4, 32, True)]),
    "2 bits": (own("auto_round:auto_gptq", bits=2), [(integers, "gptq", 2, 32, True)]),
    "3 bits": (own("auto_round:auto_gptq", bits=3), [(integers, "gptq", 3, 32, True)]),
    "asymmetric": (own("auto_round:auto_awq", sym=False), [(integers, "awq", 4, 32, False)]),
    "plain zeros": (own("auto_round", sym=False), [(integers, "gptq_v2", 4, 32, False)]),
    "mixed": (
        own("auto_round:auto_gptq", group_size=16, extra_config=MIXED),
        [(integers, "gptq", 4, 16, True), (integers, "gptq", 8, 48, True)],
    ),
    "symmetric awq": (
        NOTES | SIZES | {"quant_method": "awq", "version": "gemm", "zero_point": False},
        [(integers, "awq", 4, 32, True)],
    ),
    "fp8": (OWN | FP8 | {"group_size": 0}, [(floats, "weight_scale", 1)]),
    "fp8 rows": (OWN | FP8 | {"group_size": -1}, [(floats, "weight_scale", 64)]),
    "fp8 blocks": (OWN | BLOCK, [(floats, "weight_scale_inv", 1, 1)]),
    "as fp8": (BLOCK | {"quant_method": "fp8"}, [(floats, "weight_scale_inv", 1, 1)]),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_gives_the_logprobs_of_its_dequantized_weights(make_llm, edited, name):
    torch.manual_seed(0)
    (options, modules), folder = EXPORTS[name], edited()
    plain = load_file(folder / "model.safetensors")
    stored = {key: tensor.clone() for key, tensor in plain.items()}
    for module, (make, *arguments) in zip((Q, OUT), modules, strict=False):
        tensors, plain[f"{module}.weight"] = make(*arguments)
        del stored[f"{module}.weight"]
        stored |= {f"{module}.{key}": one.contiguous() for key, one in tensors.items()}
    (reference := make_llm()).update_weights(plain)
    save_file(stored, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": options}
    (folder / "config.json").write_text(json.dumps(config))
    assert scores(make_llm(folder)) == pytest.approx(scores(reference), abs=1e-4)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"data_type": "mx_fp"}, "data_type='mx_fp'"),
        ({"packing_format": "auto_round:fake"}, "packing_format='auto_round:fake'"),
        ({"rotation_config": {"block_size": 32}}, "rotation_config="),
        ({"extra_config": {Q: {"super_bits": 6}}}, "o_proj has super_bits=6"),
    ],
)
def test_other_schemes_are_refused_by_name(make_llm, edited, options, words):
    with pytest.raises(ModelError, match=words):
        make_llm(edited(config={"quantization_config": own("auto_round") | options}))
