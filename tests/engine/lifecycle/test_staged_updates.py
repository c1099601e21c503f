"""Weight updates that come in pieces, and under the names that trainers give them."""

import asyncio

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from fd_backends import AsyncLLM, InvalidRequestError, ModelError, SamplingParams

PARAMS = SamplingParams(max_tokens=8, seed=1, logprobs=2)


def reply(llm):
    return llm.generate("the and", PARAMS)[0].outputs


@pytest.fixture
def tensors(other):
    return load_file(other.folder / "model.safetensors")


@pytest.fixture
def new(make_llm, other):
    return reply(make_llm(other.folder))


def test_pieces_take_effect_only_at_the_commit(llm, tensors, new):
    old, update = reply(llm), llm.begin_weight_update()
    (name, first), *rest = tensors.items()
    update.add(name, first)
    update.add(dict(rest[:5]))
    update.add(iter(rest[5:]))
    for tensor in tensors.values():  # A trainer fills its buckets again.
        tensor.zero_()
    assert reply(llm) == old != new
    assert update.commit(version=7) == llm.weight_version == "7"
    assert reply(llm) == new
    with pytest.raises(ModelError, match="committed or abandoned"):
        update.add(name, first)


def test_an_incomplete_update_changes_nothing_and_can_be_completed(llm, tensors, new):
    old, update, last = reply(llm), llm.begin_weight_update(version=0), tensors.popitem()
    update.add(tensors)
    with pytest.raises(ModelError, match=f"lacks the weights {last[0]}"):
        update.commit()
    with pytest.raises(ModelError, match="given twice"):
        update.add([last, *tensors.items()])
    assert reply(llm) == old
    update.add(*last)
    assert (update.commit(), reply(llm)) == ("0", new)


def test_a_block_commits_unless_it_raises_or_abandons(llm, tensors, new):
    old = reply(llm)
    with pytest.raises(KeyError), llm.begin_weight_update() as update:
        update.add(tensors)
        raise KeyError
    with llm.begin_weight_update() as update:
        update.add(tensors)
        update.abandon()
    assert (reply(llm), llm.weight_version) == (old, "0")
    with llm.begin_weight_update() as update:
        update.add(tensors)
    assert (reply(llm), llm.weight_version) == (new, "1")


def test_the_same_with_asyncio(model, tensors, new):
    async def main():
        async with AsyncLLM(model.folder, backend="cpu") as llm:
            async with llm.begin_weight_update(version=3) as update:
                for name, tensor in tensors.items():
                    await update.add(name, tensor)
            return (await llm.generate("the and", PARAMS))[0]

    result = asyncio.run(main())
    assert (result.outputs, result.weight_version) == (new, "3")


def test_a_compiled_and_wrapped_models_names_are_taken(make_llm, other, new, tmp_path):
    trained = transformers.AutoModelForCausalLM.from_pretrained(other.folder)
    trained.model.layers[0] = torch.compile(trained.model.layers[0])
    state = torch.nn.DataParallel(torch.compile(trained)).state_dict()  # It names them as DDP does.
    assert all(name.startswith("module._orig_mod.") for name in state)
    save_file(
        {name: tensor.clone() for name, tensor in state.items()}, tmp_path / "model.safetensors"
    )
    for weights in state, tmp_path:
        (llm := make_llm()).update_weights(weights)
        assert reply(llm) == new


def test_a_refusal_lists_unexpected_names_beside_missing_ones(llm, tensors):
    tensors["policy.norm.weight"] = tensors.pop("model.norm.weight")
    with pytest.raises(ModelError, match=r"lacks .* model\.norm\.weight; .* policy\.norm\.weight$"):
        llm.update_weights(tensors)


@pytest.mark.parametrize("version", [True, 1.5, ""])
def test_a_bad_version_is_refused_before_any_piece(llm, version):
    with pytest.raises(InvalidRequestError, match="version"):
        llm.begin_weight_update(version=version)
