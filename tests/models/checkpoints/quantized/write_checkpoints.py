"""Write the tiny quantized checkpoints in `checkpoints/`, each with its format's own package.

A loader tested on files that we packed would share our misreadings of a format, so nothing here
packs or unpacks bits. Each folder also gets `expected.npz`, which holds `tokens` and the
`logprobs` that follow each of them. Those come from an unquantized float64 transformers model,
whose weights the same package dequantized from the saved files in float32. Activations are never
quantized, whatever the checkpoint's config says.

The files were written on a CPU, in a virtual environment of their own:

    pip install torch==2.13.0 transformers==5.27.1 accelerate==1.16.0 datasets==5.2.0 \\
        torchao==0.18.0 threadpoolctl protobuf pillow requests pydantic loguru psutil zstandard
    pip install --no-deps gptqmodel==7.7.0 defuser==0.0.28 device-smi==0.5.7 logbar==0.4.15 \\
        tokenicer==0.0.14 compressed-tensors==0.21.0 autoawq==0.2.9
    python tests/models/checkpoints/quantized/write_checkpoints.py gptqmodel
    python tests/models/checkpoints/quantized/write_checkpoints.py compressed-tensors
    python tests/models/checkpoints/quantized/write_checkpoints.py transformers

Recent releases of compressed-tensors no longer write `weight_g_idx`, so one folder needs an older
one. AutoAWQ needs the last transformers that it was tested with.

    pip install --no-deps compressed-tensors==0.15.0.1
    python tests/models/checkpoints/quantized/write_checkpoints.py compressed-tensors-0.15
    pip install transformers==4.51.3 datasets==3.6.0
    python tests/models/checkpoints/quantized/write_checkpoints.py autoawq
"""

import argparse
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

CHECKPOINTS = Path(__file__).parent / "checkpoints"
KEPT_FILES = ("config.json", "quantize_config.json", "model.safetensors")
VOCABULARY = 64
GROUP_SIZE = 32
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
}


def random_model(dtype, model_type="llama", **changes):
    """Build a seeded model. Norms and biases are random too, so that dropping one shows."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SHAPE | changes))
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(std=parameter.shape[-1] ** -0.5)
        else:
            parameter.data.normal_(mean=0 if name.endswith("bias") else 1, std=0.2)
    return model.to(getattr(torch, dtype)).eval()


def random_tokens(*shape, seed):
    """Draw token ids, for calibration or for the expected output."""
    import numpy as np

    return np.random.default_rng(seed).integers(VOCABULARY, size=shape)


def saved_tensors(folder):
    """Read a checkpoint's tensors as they are stored."""
    from safetensors.torch import load_file

    return load_file(folder / "model.safetensors")


def take_module(tensors, module):
    """Remove one module's tensors from a checkpoint's, and return them by their local names."""
    names = [name for name in tensors if name.rpartition(".")[0] == module]
    return {name.rpartition(".")[2]: tensors.pop(name) for name in names}


def modules_with(tensors, local_name):
    """List the modules that store a tensor of this name."""
    return [name.rpartition(".")[0] for name in tensors if name.endswith(f".{local_name}")]


def publish(name, folder, weights):
    """Copy a checkpoint into `checkpoints/`, with the output that its dequantized weights give."""
    import numpy as np
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(folder)
    del config.quantization_config
    plain = folder / "dequantized"
    config.save_pretrained(plain)
    weights = {key: weight.detach().double().contiguous() for key, weight in weights.items()}
    save_file(weights, plain / "model.safetensors", metadata={"format": "pt"})
    model, problems = AutoModelForCausalLM.from_pretrained(
        plain, torch_dtype=torch.float64, output_loading_info=True
    )
    assert model.dtype == torch.float64 and not any(problems.values()), problems
    if config.model_type == "qwen3_moe":
        model.set_experts_implementation("eager")  # The grouped product has no float64 kernel.
    tokens = random_tokens(24, seed=1)
    with torch.no_grad():
        logprobs = model(torch.tensor(tokens)[None]).logits[0].log_softmax(-1)

    target = CHECKPOINTS / name
    target.mkdir(parents=True, exist_ok=True)
    for file in KEPT_FILES:
        if (folder / file).exists():
            shutil.copyfile(folder / file, target / file)
    np.savez(target / "expected.npz", tokens=tokens, logprobs=logprobs.float().numpy())


def write_gptq(scratch):
    """Quantize, save and reload with gptqmodel's public interface, on random calibration data."""
    # These keep gptqmodel from compiling anything. It uses PCRE only to match names, for which
    # the standard module will do.
    os.environ["GPTQMODEL_DISABLE_PACK_EXT"] = "1"
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    flags = SimpleNamespace(**re.RegexFlag.__members__, CASELESS=re.IGNORECASE)
    sys.modules["pcre"] = SimpleNamespace(**vars(re), Flag=flags)
    os.environ["GPTQMODEL_CPU_WORKERS"] = "2"  # On two cores its default is too few to start.

    from gptqmodel import BACKEND, GPTQModel
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import FORMAT, QuantizeConfig
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    variants = {
        "gptq-sym": {},
        "gptq-asym-desc-act": {"sym": False, "desc_act": True},
        "gptq-v2-asym": {"sym": False, "format": FORMAT.GPTQ_V2},
        "gptq-8bit": {"bits": 8, "group_size": -1},
    }
    # The package insists on a tokenizer, even for data that is already tokenized.
    words = models.WordLevel({f"t{i}": i for i in range(VOCABULARY)}, unk_token="t0")
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(words), pad_token="t0", bos_token="t1", eos_token="t2"
    )
    calibration = [
        {"input_ids": row, "attention_mask": [1] * len(row)}
        for row in random_tokens(8, 128, seed=2).tolist()
    ]
    for name, changes in variants.items():
        source, folder = scratch / f"{name}-source", scratch / name
        settings = {"bits": 4, "group_size": GROUP_SIZE, "desc_act": False} | changes
        config = QuantizeConfig(**settings, act_group_aware=False, offload_to_disk=False)
        model = random_model("float16", attention_bias=config.desc_act)
        if not config.sym:
            # A row of positive weights has the zero point 0. Version 1 stores zero - 1 by
            # subtracting from the packed word, so this row borrows from the next one's field.
            model.model.layers[0].mlp.up_proj.weight.data[3].abs_().add_(0.05)
        model.save_pretrained(source)
        tokenizer.save_pretrained(source)
        quantizer = GPTQModel.load(str(source), config, device="cpu", dtype="float16")
        quantizer.quantize(calibration, backend=BACKEND.GPTQ_TORCH)
        quantizer.save(str(folder))

        loaded = GPTQModel.load(
            str(folder), backend=BACKEND.GPTQ_TORCH, device="cpu", dtype="float16"
        )
        weights = saved_tensors(folder)
        for path, module in loaded.model.named_modules():
            if isinstance(module, TorchLinear):
                stored = take_module(weights, path)
                module.scales = stored["scales"].float()
                weights[f"{path}.weight"] = module.dequantize_weight().T
                if "bias" in stored:
                    weights[f"{path}.bias"] = stored["bias"]
        publish(name, folder, weights)


def write_awq(scratch):
    """Quantize and save with AutoAWQ's public interface, on random calibration data."""
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm

    source, folder = scratch / "source", scratch / "awq"
    random_model("float16").save_pretrained(source)
    quantizer = AutoAWQForCausalLM.from_pretrained(str(source), device_map="cpu")
    quantizer.quantize(
        quant_config={"w_bit": 4, "q_group_size": GROUP_SIZE, "zero_point": True},
        calib_data=random_tokens(8, 128, seed=2).tolist(),
        max_calib_seq_len=128,
        # The search for clipping ranges takes rows 64 at a time, and `v_proj` has 32.
        apply_clip=False,
    )
    quantizer.save_quantized(str(folder))

    weights = saved_tensors(folder)
    for module in modules_with(weights, "qweight"):
        stored = take_module(weights, module)
        weights[f"{module}.weight"] = dequantize_gemm(
            stored["qweight"], stored["qzeros"], stored["scales"].float(), 4, GROUP_SIZE
        ).T
    publish("awq", folder, weights)


def observe_weight(module):
    """Set a module's scales and zero points from the extremes of each group of its weights.

    The observers that usually do this belong to llm-compressor, not to compressed-tensors.
    """
    import torch
    from compressed_tensors.quantization.utils import calculate_qparams

    arguments = module.quantization_scheme.weights
    weight = module.weight.data
    if arguments.actorder == "group":
        order = torch.randperm(weight.shape[1])
        module.weight_g_idx.data.copy_(order.argsort() // GROUP_SIZE)
        weight = weight[:, order]
    rows, columns = torch.atleast_2d(module.weight_scale).shape
    tiles = weight.reshape(rows, weight.shape[0] // rows, columns, -1)
    scale, zero = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), arguments)
    module.weight_scale.data.copy_(scale.reshape_as(module.weight_scale))
    if not arguments.symmetric:
        module.weight_zero_point.data.copy_(zero)


def observe_input(module, inputs):
    """Set a module's static input scale from one batch. This is a forward pre-hook."""
    from compressed_tensors.quantization.utils import calculate_qparams

    arguments = module.quantization_scheme.input_activations
    scale, _ = calculate_qparams(inputs[0].min(), inputs[0].max(), arguments)
    module.input_scale.data.copy_(scale)


def write_compressed(folder, model, layout, ignore=("lm_head",), **scheme):
    """Round to nearest, pack and describe one model with compressed-tensors' own classes."""
    import torch
    from compressed_tensors.compressors import BaseCompressor, ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from safetensors.torch import save_file
    from transformers import AutoConfig

    groups = {"group_0": {"targets": ["Linear"], **scheme}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=list(ignore)))
    modules = [module for module in model.modules() if hasattr(module, "weight_scale")]
    for module in modules:
        observe_weight(module)
    static = [module for module in modules if hasattr(module, "input_scale")]
    for module in static:
        module.register_forward_pre_hook(observe_input)
    if static:
        with torch.no_grad():
            model(torch.tensor(random_tokens(8, 128, seed=2)))
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=layout)
    compressor.compress_model(model)
    model.config.architectures = [type(model).__name__]
    model.config.dtype = model.dtype
    model.config.save_pretrained(folder)
    tensors = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    compressor.update_config(folder)

    saved = QuantizationConfig.model_validate(
        AutoConfig.from_pretrained(folder).quantization_config
    )
    reader = BaseCompressor.get_value_from_registry(saved.format)
    weights = saved_tensors(folder)
    for module in modules_with(weights, "weight_scale"):
        stored = take_module(weights, module)
        stored["weight_scale"] = stored["weight_scale"].float()
        weight = reader.decompress(stored, saved.config_groups["group_0"])["weight"]
        assert weight.dtype == torch.float32
        weights[f"{module}.weight"] = weight
    publish(folder.name, folder, weights)


def split_experts(model):
    """Give each expert and the router linear layers of their own, as published files have them.

    transformers holds all of a layer's experts in two tensors, which `Linear` does not target.
    The result is only for saving and cannot run.
    """
    from torch import nn

    def linear(weight):
        layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False)
        layer.weight = nn.Parameter(weight.detach().clone())
        return layer

    block = model.model.layers[0].mlp
    experts = nn.ModuleList()
    for gate_up, down in zip(block.experts.gate_up_proj, block.experts.down_proj, strict=True):
        gate, up = gate_up.chunk(2)
        parts = {"gate_proj": linear(gate), "up_proj": linear(up), "down_proj": linear(down)}
        experts.append(nn.ModuleDict(parts))
    block.experts, block.gate = experts, linear(block.gate.weight)
    return model


def write_compressed_tensors(scratch):
    """Write every compressed-tensors checkpoint that the current release can."""
    int4 = {"num_bits": 4, "strategy": "group", "group_size": GROUP_SIZE}
    int8 = {"num_bits": 8, "strategy": "channel"}
    fp8 = {"num_bits": 8, "type": "float"}
    variants = {
        "ct-int4": ("pack-quantized", int4, None),
        "ct-int8-packed": ("pack-quantized", int8, None),
        "ct-w8a8": ("int-quantized", int8, {"num_bits": 8, "strategy": "token", "dynamic": True}),
        "ct-fp8": ("float-quantized", fp8 | {"strategy": "tensor"}, fp8 | {"strategy": "tensor"}),
        "ct-fp8-block": (
            "float-quantized",
            fp8 | {"strategy": "block", "block_structure": [32, 32]},
            fp8 | {"strategy": "group", "group_size": 32, "dynamic": True},
        ),
    }
    for name, (layout, weights, inputs) in variants.items():
        model = random_model("bfloat16")
        write_compressed(scratch / name, model, layout, weights=weights, input_activations=inputs)

    model = random_model(
        "bfloat16",
        "qwen3_moe",
        head_dim=16,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=32,
        norm_topk_prob=True,
    )
    write_compressed(
        scratch / "ct-int4-moe",
        split_experts(model),
        "pack-quantized",
        ignore=("lm_head", "re:.*mlp.gate$"),
        weights=int4,
    )


def write_compressed_tensors_actorder(scratch):
    """Write zero points and scattered groups. The order is random, not that of activations."""
    weights = {"num_bits": 4, "group_size": GROUP_SIZE, "symmetric": False, "actorder": "group"}
    folder = scratch / "ct-int4-asym-actorder"
    write_compressed(folder, random_model("bfloat16"), "pack-quantized", weights=weights)


def write_fine_grained_fp8(scratch):
    """Call transformers' FP8 conversion directly, since quantizing while loading needs a GPU."""
    import torch
    from transformers import AutoModelForCausalLM, FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    # The conversion skips a matrix that is not made of whole blocks, hence the wide heads.
    model = random_model("bfloat16", hidden_size=128, intermediate_size=256, head_dim=64)
    config = FineGrainedFP8Config(modules_to_not_convert=["lm_head"])
    tensors = model.state_dict()
    projections = {name: tensors[name] for name in tensors if name.endswith("_proj.weight")}
    tensors |= Fp8Quantize(FineGrainedFP8HfQuantizer(config)).convert(projections)
    model.config.quantization_config = config
    folder = scratch / "fp8-block"
    model.save_pretrained(folder, state_dict=tensors)

    loaded = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=FineGrainedFP8Config(dequantize=True)
    )
    publish("fp8-block", folder, loaded.state_dict())


WRITERS = {
    "gptqmodel": write_gptq,
    "autoawq": write_awq,
    "compressed-tensors": write_compressed_tensors,
    "compressed-tensors-0.15": write_compressed_tensors_actorder,
    "transformers": write_fine_grained_fp8,
}


def main():
    """Write the checkpoints of the package that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("package", choices=WRITERS)
    write = WRITERS[parser.parse_args().package]
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch))


if __name__ == "__main__":
    main()
