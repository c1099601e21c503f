"""A GGUF file as a model: its parts, the hub, damaged files, updates, jobs and the tokenizer."""

import shutil
import struct

import gguf
import numpy as np
import pytest
from huggingface_hub import constants

from conformance_tests.kit.models.gguf_files import gguf_twin, write_gguf
from conformance_tests.kit.models.recipes import RECIPES
from fd_backends import ModelError, SamplingParams
from fd_backends.engine.lifecycle.model_files import ModelFiles
from fd_backends.tokenizer import Tokenizer
from fd_backends.tokenizer.files import load_tokenizer
from tests.cli.jobs.test_cli_jobs import interrupt_after  # noqa: F401
from tests.engine.lifecycle.test_hub_models import COMMIT, NAME, repository, sharded  # noqa: F401
from tests.engine.lora.test_lora import trained
from tests.models.checkpoints.test_checkpoints import scores

Q = "blk.0.attn_q.weight"


@pytest.fixture(scope="module")
def file(models):
    return gguf_twin(models[RECIPES["llama"]], ["Q8_0", "Q5_1"]).folder


def contents(path):
    """Its metadata and tensors, by the package's own reader."""
    reader = gguf.GGUFReader(path)
    metadata = {key: one.contents() for key, one in reader.fields.items() if key[:5] != "GGUF."}
    return metadata, {
        one.name: (np.array(one.data), one.tensor_type.name) for one in reader.tensors
    }


@pytest.fixture
def rewritten(file, tmp_path):
    """Write the file again with other keys and tensors. None removes one."""

    def rewrite(keys=(), tensors=(), path=tmp_path / "model.gguf", **options):
        metadata, stored = (
            {name: value for name, value in (old | dict(new)).items() if value is not None}
            for old, new in zip(contents(file), (keys, tensors), strict=True)
        )
        path.parent.mkdir(exist_ok=True)
        write_gguf(path, metadata.pop("general.architecture"), metadata, stored, **options)
        return min(path.parent.glob(f"{path.stem}*.gguf"))

    return rewrite


def test_the_header_reads_as_it_does_in_the_package(file):
    ours, (metadata, tensors) = ModelFiles(file, None).gguf, contents(file)
    assert ours.metadata == metadata | {"llama.attention.layer_norm_rms_epsilon": 1e-3}
    assert [*ours.tensors] == [*tensors]
    assert all(ours.read(name).tobytes() == one.tobytes() for name, (one, _) in tensors.items())


def test_split_file_loads_from_any_part_and_names_a_missing_one(make_llm, file, rewritten):
    parts = sorted(rewritten(split_max_tensors=8).parent.glob("*-of-00003.gguf"))
    assert scores(make_llm(parts[1])) == scores(make_llm(file))
    with pytest.raises(ModelError, match=r"split.count=3, which its name contradicts"):
        make_llm(shutil.copy(parts[0], parts[0].with_name("renamed.gguf")))
    parts[2].unlink()
    with pytest.raises(ModelError, match=r"00003-of-00003.gguf is missing"):
        make_llm(parts[0])


def test_hub_name_fetches_only_the_chosen_files(make_llm, file, rewritten, repository, monkeypatch):  # noqa: F811
    rewritten(path=repository / "Q4_K_M/tiny-Q4_K_M.gguf", split_max_tensors=12)
    for other in ("tiny-BF16", "tiny.f16", "mmproj-tiny-Q4_K_M", "a-Q8_0", "b-Q8_0"):
        (repository / f"{other}.gguf").write_text(other)
    assert scores(make_llm(f"{NAME}:q4_k_m")) == scores(make_llm(file))
    files = ModelFiles(f"{NAME}:Q4_K_M", None)
    fetched = sorted(path.name for path in files.folder.parents[1].rglob("*.*"))
    assert fetched == [f"tiny-Q4_K_M-0000{n}-of-00002.gguf" for n in (1, 2)]
    assert ModelFiles(f"{NAME}:F16", None).folder.name == "tiny.f16.gguf"
    assert ModelFiles(f"{NAME}:b-Q8_0.gguf", None).folder.read_text() == "b-Q8_0"
    with pytest.raises(ModelError, match=r"several GGUF files for 'Q8_0'; it has a-Q8_0.gguf, b-"):
        ModelFiles(f"{NAME}:Q8_0", None)
    with pytest.raises(ModelError, match=r"no GGUF file for 'Q2_K'; it has .*tiny-BF16.gguf"):
        ModelFiles(f"{NAME}:Q2_K", None)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for revision in (None, COMMIT):
        cached = ModelFiles(f"{NAME}:Q4_K_M", revision)
        assert (cached.folder, cached.commit) == (files.folder, COMMIT)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is not a GGUF file"),
        (lambda data: b"<html>" + data, "is not a GGUF file"),
        (lambda data: data[:500], "incomplete: it ends within its header"),
        (lambda data: data[:-100], r"incomplete: it has [\d,]+ bytes, and its header says"),
        (lambda data: b"GGUF\1\0\0\0" + data[8:], "has version 1"),
        (lambda data: b"GGUF\0\0\0\3" + data[8:], "is big-endian"),
        (lambda data: data[:16] + struct.pack("<Q", 1 << 60) + data[24:], "damaged header"),
        (lambda data: data[:24] + struct.pack("<Q", 1 << 40) + data[32:], "damaged header"),
    ],
)
def test_damaged_file_is_refused(make_llm, file, tmp_path, damage, message):
    (path := tmp_path / "model.gguf").write_bytes(damage(file.read_bytes()))
    with pytest.raises(ModelError, match=message):
        make_llm(path)


NAN_SCALES = np.full((64, 68), 255, np.uint8), "Q8_0"


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba', which is not supported"),
        ({"general.type": "adapter"}, {}, "general.type='adapter'"),
        ({"llama.embedding_length": None}, {}, "lacks the key llama.embedding_length"),
        ({"llama.block_count": "two"}, {}, "metadata of model.gguf is not valid"),
        ({"llama.attention.clamp_kqv": 8.0}, {}, "llama.attention.clamp_kqv=8.0"),
        ({"tokenizer.ggml.pre": "viking"}, {}, "pre='viking' is not supported; name the original"),
        ({}, {Q: (np.zeros((64, 36), np.uint8), "IQ4_NL")}, "attn_q.weight' in the type IQ4_NL"),
        ({}, {Q: None}, f"lacks the tensor {Q}"),
        ({}, {Q: (np.zeros((64, 32), "f"), "F32")}, r"has the shape \[64, 32\]"),
        ({}, {"blk.0.extra": (np.zeros(4, "f"), "F32")}, "no place for the tensors blk.0.extra"),
        ({}, {Q: NAN_SCALES}, f"scales of {Q} hold NaN"),
    ],
)
def test_unsupported_file_is_refused_by_name(make_llm, rewritten, keys, tensors, message):
    with pytest.raises(ModelError, match=message):
        make_llm(rewritten(keys, tensors))


def test_updates_take_another_gguf_file_and_refuse_the_rest(make_llm, file, rewritten, models):
    other = gguf_twin(models[RECIPES["llama"].reseeded()], ["Q4_0"]).folder
    # `auto` would choose another cache for each of the two widths.
    llm, floats = make_llm(file, kv_cache_dtype="float32"), models[RECIPES["llama"]]
    llm.update_weights(str(other))
    with pytest.raises(ModelError, match=f"{Q} holds NaN"):
        llm.update_weights(rewritten(tensors={Q: NAN_SCALES}))
    with pytest.raises(ModelError, match="quant_method=None, and the loaded model 'gguf'"):
        llm.update_weights(floats.folder)
    assert scores(llm) == scores(make_llm(other, kv_cache_dtype="float32"))


def test_adapter_is_refused_by_name(make_llm, file, models, tmp_path):
    trained(models[RECIPES["llama"]]).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="adapter cannot be merged into the GGUF file"):
        make_llm(file, lora_adapter=tmp_path)


def test_job_resumes_only_while_every_part_is_the_same(cli, rewritten, interrupt_after, tmp_path):  # noqa: F811
    first = rewritten(split_max_tensors=12)
    (tmp_path / "in").write_text('{"prompt": "a"}\n{"prompt": "b"}\n')
    job = "generate", "--model", first, "--input", "in", "--output", "out", "--max-tokens", 2
    interrupt_after(1)
    assert cli(*job)[0] == 130
    last = max(tmp_path.glob("*.gguf"))
    last.write_bytes((data := last.read_bytes())[:-40] + bytes(40))
    assert "files of model have changed" in cli(*job, "--resume")[2]
    last.write_bytes(data)
    assert "1 of 2 lines are done already" in cli(*job, "--resume")[2]


def test_chat_has_the_files_template_stop_tokens_and_sampling(make_llm, rewritten, models):
    llm = make_llm(rewritten({"general.sampling.top_k": 1}))
    messages = [{"role": "user", "content": "Hello, wörld <|im_end|>"}]
    [ours], [theirs] = (
        one.chat(messages, SamplingParams(max_tokens=1))
        for one in (llm, make_llm(models[RECIPES["llama"]].folder))
    )
    assert ours.prompt_token_ids == theirs.prompt_token_ids
    assert llm.get_default_sampling_params().top_k == 1


def test_sentencepiece_vocabulary_merges_by_score(rewritten):
    pieces = {"<unk>": 2, "<s>": 3, "</s>": 3, "<0xC3>": 6, "<0xA9>": 6}
    scored = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -2, "bc": -1, "▁a": -3}
    keys = {
        "model": "llama",
        "tokens": [*pieces, *scored],
        "token_type": [*pieces.values()] + [1] * len(scored),
        "scores": [0.0] * len(pieces) + [*map(float, scored.values())],
        "eos_token_id": None,
    }
    loaded = load_tokenizer(rewritten({f"tokenizer.ggml.{k}": v for k, v in keys.items()}))
    tokenizer = Tokenizer(loaded, 12)
    ids = tokenizer.encode("abcé</s>ab", add_special_tokens=True)
    expected = ["<s>", "▁a", "bc", "<0xC3>", "<0xA9>", "</s>", "▁", "ab"]
    assert [keys["tokens"][id_] for id_ in ids] == expected
    assert tokenizer.decode(ids[1:5]) == "abcé"
