"""A multimodal checkpoint runs as its text model. Gemma 3 stands for every such family."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from conformance_tests.kit.models.quantized import quantized_checkpoint
from conformance_tests.kit.models.recipes import RECIPES
from fd_backends import InvalidRequestError, LoraAdapter, ModelError, SamplingParams
from fd_backends.engine.lifecycle.config_overrides import with_overrides
from fd_backends.support.multimodal import text_options
from tests.models.checkpoints.test_checkpoints import PROMPT, scores
from tests.models.comparing import assert_matches_transformers, scored_by_transformers

GEMMA = RECIPES["gemma3"]
VISION = {
    "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1,
    "image_size": 8, "patch_size": 4,
}  # fmt: skip


def with_vision(model):
    """The text model inside transformers' multimodal class."""
    text = transformers.AutoModelForCausalLM.from_pretrained(model.folder, dtype="float32")
    config = transformers.Gemma3Config(
        text_config=text.config.to_dict(),
        vision_config=VISION,
        mm_tokens_per_image=4,
        tie_word_embeddings=text.config.tie_word_embeddings,
    )
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    return whole


def saved(model, folder, **options):
    shutil.copytree(model.folder, folder)
    with_vision(model).save_pretrained(folder, **options)
    return folder


@pytest.mark.parametrize(
    ("original", "prefix"), [(True, "language_model.model."), (False, "model.language_model.")]
)
def test_either_spelling_on_disk_loads(make_llm, models, tmp_path, caplog, original, prefix):
    model = models[GEMMA.retrained()]
    folder = saved(model, tmp_path / "whole", save_original_format=original)
    assert f"{prefix}norm.weight" in load_file(folder / "model.safetensors")
    assert_matches_transformers(make_llm(folder), model)
    assert "multimodal or other weights" in caplog.text


def test_a_trainers_state_dict_and_a_folder_update_it(make_llm, models, tmp_path):
    old, new = models[GEMMA], models[GEMMA.retrained()]
    llm = make_llm(saved(old, tmp_path / "old"))
    llm.update_weights(saved(new, tmp_path / "new"))
    assert_matches_transformers(llm, new)
    unbounded = {"model.vision_tower.input_max": torch.tensor(torch.inf)}  # As Gemma 4's may be.
    llm.update_weights(with_vision(old).state_dict() | unbounded)
    assert_matches_transformers(llm, old)
    with pytest.raises(ModelError, match=r"no place for the weights model\.audio_tower\.weight"):
        llm.update_weights(
            with_vision(old).state_dict() | {"model.audio_tower.weight": torch.ones(1)}
        )


def test_the_outer_quantization_config_and_stop_ids_count(make_llm, models, tmp_path):
    model = quantized_checkpoint(models[GEMMA], "int8")
    folder = shutil.copytree(model.folder, tmp_path / "whole")
    tensors = load_file(folder / "model.safetensors")
    save_file({f"language_model.{n}": t for n, t in tensors.items()}, folder / "model.safetensors")
    text = json.loads((folder / "config.json").read_text()) | {"tie_word_embeddings": False}
    outer = {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "quantization_config": text.pop("quantization_config"),
        "tie_word_embeddings": True,
        "eos_token_id": [*range(text["vocab_size"])],
    }
    (folder / "config.json").write_text(json.dumps(outer | {"text_config": text}))
    (folder / "generation_config.json").unlink(missing_ok=True)
    llm = make_llm(folder)
    assert_matches_transformers(llm, model)
    [result] = llm.generate([[5, 6]], SamplingParams(max_tokens=9))
    assert len(result.outputs[0].token_ids) == 1


@pytest.mark.parametrize("nested", [False, True])
def test_an_override_reaches_the_text_model_wherever_the_key_was(nested):
    text = {"rope_theta": 5, "tie_word_embeddings": True, "quantization_config": {"a": 1, "b": 2}}
    config = {"tie_word_embeddings": True, "torch_dtype": "float16", "text_config": text}
    given = {"rope_theta": 7, "tie_word_embeddings": False, "dtype": "float32"}
    changes = given | {"quantization_config": {"a": None}}
    assert text_options(
        with_overrides(config, {"text_config": changes} if nested else changes)
    ) == {
        "rope_theta": 7,
        "tie_word_embeddings": False,
        "torch_dtype": "float32",
        "quantization_config": {"b": 2},
    }


@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model."])
def test_an_adapter_of_the_whole_model_changes_its_text_model(make_llm, models, tmp_path, prefix):
    """Its patterns have the trainer's names, and its part in the vision tower has no effect."""
    model, random = models[GEMMA], np.random.default_rng(0)
    down, up = random.normal(0, 0.1, (2, 104)), random.normal(0, 0.1, (72, 2))
    module, tower = f"{prefix}layers.1.mlp.down_proj", "model.vision_tower.layers.0.mlp.fc1"
    tensors = {
        f"base_model.model.{owner}.lora_{part}.weight": values.astype(np.float32)
        for owner in (module, tower)
        for part, values in (("A", down), ("B", up))
    }
    config = {"r": 2, "lora_alpha": 2, "alpha_pattern": {module: 6}, "target_modules": [module]}
    llm = make_llm(saved(model, tmp_path / "whole"))
    llm.update_weights(LoraAdapter(tensors, config))
    reference = transformers.AutoModelForCausalLM.from_pretrained(model.folder, dtype="float32")
    reference.model.layers[1].mlp.down_proj.weight.data += torch.tensor(3 * up @ down)
    assert scores(llm) == pytest.approx(scored_by_transformers(reference, PROMPT), abs=2e-4)
    with pytest.raises(ModelError, match="whose tensors it lacks"):
        more = [module, module.replace(".1.", ".0.")]
        llm.update_weights(LoraAdapter(tensors, config | {"target_modules": more}))


def test_an_image_is_refused_by_name(make_llm, models):
    content = [{"type": "text", "text": "Hi"}, {"type": "image_url", "image_url": {"url": "x"}}]
    with pytest.raises(InvalidRequestError, match=r"image_url.*only text"):
        make_llm(models[GEMMA].folder).chat([{"role": "user", "content": content}])


def test_a_family_without_towers_refuses_a_text_config(make_llm, edited):
    with pytest.raises(ModelError, match="has no multimodal checkpoints"):
        make_llm(edited(config={"text_config": {}}))
