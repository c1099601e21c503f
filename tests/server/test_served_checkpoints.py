"""`conform --url` on the suite's own checkpoints, against servers with a plugin's usual faults."""

import dataclasses
import hashlib
import json
import re

import numpy as np
import pytest
import transformers

from conformance_tests.server import checkpoints
from conformance_tests.server.running import check_server
from conformance_tests.settings import Settings
from fd_backends.engine.scheduling.sequence import Sequence
from tests.levels import CI, FULL_FAULTS
from tests.server.test_black_box import tampering

BLOCK = 16


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    checkpoints.write_for_servers(folder := tmp_path_factory.mktemp("served"))
    return folder


@pytest.fixture
def start(root, make_llm):
    def engine(family="qwen3", **options):
        usual = {
            "block_size": BLOCK,
            "num_blocks": checkpoints.CACHE_SLOTS // BLOCK,
            "max_model_len": checkpoints.MAX_MODEL_LEN,
            "max_num_batched_tokens": checkpoints.CHUNK,
            "max_num_seqs": 8,
        }
        return make_llm(root / family, **usual | options)

    return engine


def check(server, root, name, dtype="bfloat16", family="qwen3"):
    settings = Settings(model=str(root / family), dtypes=(dtype,), checks=(name,))
    return check_server(server.url, None, settings)


def changing_steps(change):
    """Make a fault out of a function that changes the arrays of each step's batch in place."""

    def plant(llm, monkeypatch):
        forward, memory = llm.engine.runner.forward, {}

        def faulty(batch):
            layout = batch.layout
            copies = {name: getattr(layout, name).copy() for name in ("positions", "slot_mapping")}
            layout = dataclasses.replace(layout, **copies)
            batch = dataclasses.replace(batch, layout=layout, token_ids=batch.token_ids.copy())
            starts = layout.query_starts
            for rows in map(slice, starts[:-1], starts[1:]):
                change(
                    batch.token_ids[rows], layout.positions[rows], layout.slot_mapping[rows], memory
                )
            return forward(batch)

        monkeypatch.setattr(llm.engine.runner, "forward", faulty)

    return plant


@changing_steps
def new_block_is_not_written(tokens, positions, slots, memory):
    """The block table of a decoding row lags one step behind."""
    if len(positions) == 1 and positions[0] and positions[0] % BLOCK == 0:
        slots[0] = -1


@changing_steps
def chunks_last_row_is_not_written(tokens, positions, slots, memory):
    if len(positions) == checkpoints.CHUNK:
        slots[-1] = -1


@changing_steps
def hit_starts_at_the_prompts_first_token(tokens, positions, slots, memory):
    """The rows after a prefix hit take their tokens from the start of the prompt."""
    if positions[0] == 0:
        memory["start"] = tokens.copy()
    elif positions[0] not in memory.get("ends", ()):
        tokens[:] = np.resize(memory["start"], len(tokens))
    memory["ends"] = [positions[-1] + 1]


@changing_steps
def resumed_request_loses_its_output(tokens, positions, slots, memory):
    """What it had drawn is recomputed as padding. Only a preempted one prefills past its prompt."""
    if len(positions) > 1:
        tokens[:-1][positions[:-1] >= 80] = 0


@changing_steps
def resumed_request_is_one_token_behind(tokens, positions, slots, memory):
    if 1 < len(positions) < checkpoints.CHUNK - 8 and positions[-1] >= 80:
        tokens[-1] = tokens[-2]


def hash_leaves_out_earlier_blocks(llm, monkeypatch):
    def unchained(self, block, size):
        tokens = self.tokens(block * size, (block + 1) * size)
        return hashlib.sha1(repr((block, tokens)).encode()).digest()

    monkeypatch.setattr(Sequence, "prefix_hash", unchained)


def slot_keeps(*fields):
    """A request that leaves these fields out gets the values of the one before it."""
    last = {}

    def inherit(body):
        body, own = last | body, {field: body[field] for field in fields if field in body}
        last.clear()
        last.update(own)
        return body

    return tampering(inherit)


@pytest.mark.parametrize(
    ("name", "fault", "where"),
    [
        ("lengths", new_block_is_not_written, "after a prompt of 15 tokens"),
        pytest.param("lengths", chunks_last_row_is_not_written, "of 128 tokens", marks=CI),
        pytest.param("prefix_hits", hit_starts_at_the_prompts_first_token, "repeated", marks=CI),
        pytest.param("prefix_hits", hash_leaves_out_earlier_blocks, "after other", marks=CI),
        pytest.param("preemption", resumed_request_loses_its_output, "outgrew", marks=CI),
        pytest.param(
            "preemption", resumed_request_is_one_token_behind, "outgrew", marks=FULL_FAULTS
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_caught_within_the_limit_of_16_bits(
    serve, start, root, monkeypatch, name, fault, where
):
    llm = start(async_scheduling=False, enable_prefix_caching=name != "preemption")
    fault(llm, monkeypatch)
    [found] = check(serve(llm), root, f"server.{name}").checks
    assert found.outcome == "wrong" and where in found.failure.subject, found


@CI
@pytest.mark.parametrize("field", ["frequency_penalty", "stop"])
def test_settings_that_stay_in_a_slot_are_caught(serve, start, root, field):
    [found] = check(serve(start(), wrap=slot_keeps(field)), root, "server.repeat").checks
    assert found.outcome == "wrong", found


@CI
def test_a_right_server_passes_with_evidence(serve, start, root):
    report = check(serve(start()), root, "server", "float32")
    assert {one.name: one.note for one in report.checks if one.outcome != "passed"} == {}
    notes = {one.name: one.note for one in report.checks}
    assert re.fullmatch(r"the server counted [1-9]\d* preemptions", notes["server.preemption"])
    assert re.match(r"[1-9][\d,]* prompt tokens came from the cache", notes["server.prefix_hits"])


@FULL_FAULTS
@pytest.mark.parametrize("family", checkpoints.FAMILIES)
def test_a_right_server_passes_in_16_bits(serve, start, root, family):
    server = serve(start(family, backend="torch-cpu", dtype="bfloat16"))
    for name in ("server.lengths", "server.prefix_hits", "server.repeat", "server.echo"):
        report = check(server, root, name, family=family)
        assert report.passed, report.to_json()


def hiding(*words):
    """Spoil these names in every reply, as if the server had no such fields."""
    pattern = re.compile("|".join(words).encode())
    return tampering(on_reply=lambda data: pattern.sub(b"x", data))


@CI
@pytest.mark.parametrize(
    ("name", "options", "hidden", "said"),
    [
        ("prefix_hits", {}, "cached_tokens", "could not tell whether a prefix hit happened"),
        ("prefix_hits", {"enable_prefix_caching": False}, "@", "a prefix hit never happened"),
        pytest.param(
            "preemption", {}, "preempt", "could not tell whether a preemption", marks=FULL_FAULTS
        ),
        pytest.param(
            "preemption", {"num_blocks": 200}, "@", "preemption never happened", marks=FULL_FAULTS
        ),
    ],
)
def test_a_case_that_may_not_have_occurred_is_not_passed(
    serve, start, root, name, options, hidden, said
):
    report = check(serve(start(**options), wrap=hiding(hidden)), root, f"server.{name}")
    [found] = report.checks
    assert found.outcome == "skipped" and said in found.note
    assert any(found.name in reason for reason in report.left_out()[1:])


def test_another_model_is_not_judged(serve, model):
    settings = Settings(model=str(model.folder), checks=("server.lengths",))
    [found] = check_server(serve().url, None, settings).checks
    assert found.outcome == "skipped" and "--write-checkpoints" in found.note


@pytest.mark.parametrize("family", checkpoints.FAMILIES)
def test_a_checkpoint_has_what_other_servers_need(root, family):
    config = json.loads((root / family / "config.json").read_text())
    assert config["head_dim"] == config["hidden_size"] // config["num_attention_heads"] == 128
    assert config["torch_dtype"] == "bfloat16" and "dtype" not in config  # FastDeploy refuses both.
    tokenizer = transformers.AutoTokenizer.from_pretrained(root / family)
    assert len(tokenizer) == config["vocab_size"]
    assert (tokenizer.pad_token_id, tokenizer.eos_token_id) == (509, config["eos_token_id"])
    words = [*checkpoints.WORD_IDS]
    assert tokenizer.encode(tokenizer.decode(words)) == words
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "是"}], tokenize=False)
    assert tokenizer.decode(tokenizer.encode(chat)) == "<|im_start|>user\n是<|im_end|>\n"


def test_the_command_writes_them_and_says_how_to_serve_them(cli, tmp_path):
    status, said, _ = cli("conform", "--write-checkpoints", "tiny")
    assert not status and {path.name for path in (tmp_path / "tiny").iterdir()} == {
        *checkpoints.FAMILIES
    }
    for words in (
        "vllm serve tiny/qwen3",
        "--num-gpu-blocks-override 16",
        "--model tiny/qwen3 --d",
    ):
        assert words in said
    assert "exists already" in cli("conform", "--write-checkpoints", "tiny")[2]
    assert "no other option" in cli("conform", "--write-checkpoints", "new", "--quick")[2]
