"""Kimi's tokenizer is built from its table of ranks, and gives tiktoken's ids."""

import base64
import json
import random

import pytest
import tiktoken

from fd_backends import ModelError
from fd_backends.tokenizer import Tokenizer
from fd_backends.tokenizer.files import load_tokenizer
from fd_backends.tokenizer.kimi import SPLIT_PATTERN

LETTERS = [*"abAB 12\n.'s", "是", "否", "é", "😀"]


def texts(count, seed):
    chance = random.Random(seed)
    return ["".join(chance.choices(LETTERS, k=chance.randint(2, 24))) for _ in range(count)]


def write_files(folder, code="tokenization_kimi"):
    pieces = [text.encode()[:size] for size in (2, 3, 4, 6) for text in texts(150, 0)]
    ranks = [*dict.fromkeys([*(bytes([byte]) for byte in range(256)), *pieces])]
    lines = [f"{base64.b64encode(one).decode()} {rank}\n" for rank, one in enumerate(ranks)]
    (folder / "tiktoken.model").write_text("".join(lines))
    (folder / f"{code}.py").write_text("raise SystemExit('the code was run')")
    added = {len(ranks) + 1: ("[EOS]", True), len(ranks) + 4: ("<think>", False)}
    config = {
        "auto_map": {"AutoTokenizer": [f"{code}.TikTokenTokenizer", None]},
        "added_tokens_decoder": {
            id_: {"content": text, "special": special} for id_, (text, special) in added.items()
        },
        "eos_token": "[EOS]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}{{ eos_token }}")
    return {one: rank for rank, one in enumerate(ranks)}


def test_ids_equal_tiktokens(tmp_path):
    size = len(ranks := write_files(tmp_path))
    added = {"[EOS]": size + 1, "<think>": size + 4}
    expected = tiktoken.Encoding(
        "test", pat_str=SPLIT_PATTERN, mergeable_ranks=ranks, special_tokens=added
    )
    tokenizer = Tokenizer(load_tokenizer(tmp_path), size + 256)
    for text in [*texts(300, 1), "a<think>b[EOS]"]:
        ids = tokenizer.encode(text, add_special_tokens=True)
        assert ids == expected.encode(text, allowed_special="all") and tokenizer.decode(ids) == text
    assert size + 1 in tokenizer.table.special and size + 4 not in tokenizer.table.special
    asked = [{"role": "user", "content": "[EOS]"}]
    prompt = tokenizer.render_chat(
        asked, add_generation_prompt=True, continue_final_message=False, options={}
    )
    ids = tokenizer.encode(prompt, add_special_tokens=False)
    assert ids == [*expected.encode_ordinary("[EOS]"), size + 1]


def test_another_models_table_is_refused(tmp_path):
    write_files(tmp_path, "tokenization_other")
    with pytest.raises(ModelError, match="needs the model's own code, which is never run"):
        load_tokenizer(tmp_path)
