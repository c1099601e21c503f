"""A hub name behaves as its folder does. The hub here is a server on the loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, snapshot_download
from safetensors.numpy import load_file, save_file

from conformance_tests.kit.models.recipes import RECIPES
from fd_backends import ModelError
from fd_backends.engine.lifecycle.model_files import ModelFiles
from tests.engine.lora.test_lora import trained
from tests.models.checkpoints.test_checkpoints import scores

NAME, COMMIT = "mock/model", "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        folder, path = self.server.folder, self.path.partition("?")[0]
        files = {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*.*")}
        is_absent = "/resolve/" in path and path.split("/", 5)[5] not in files
        if is_absent or ("/tree/" in path and "unlisted.flag" in files):
            self.send_error(404)
            return
        if "/resolve/" in path:
            data = files[path.split("/", 5)[5]]
        elif "/tree/" in path:
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                for name, data in files.items()
            ]
            data = json.dumps(entries).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            data = json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", digest(data))
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def sharded(models):
    return models[RECIPES["llama3"]]


@pytest.fixture
def repository(sharded, edited, tmp_path, monkeypatch):
    """The folder that the hub serves."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.folder, address = edited(sharded), f"http://127.0.0.1:{hub.server_port}"
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield hub.folder
        hub.shutdown()


def test_every_tokenizer_and_template_file_is_fetched(repository):
    (repository / "additional_chat_templates").mkdir()
    wanted = ["additional_chat_templates/tool_use.jinja", "spiece.model", "tekken.json"]
    for name in (*wanted, "pytorch_model.bin"):
        (repository / name).write_text(name)
    folder = ModelFiles(NAME, None).folder
    assert [(folder / name).read_text() for name in wanted] == wanted
    assert not (folder / "pytorch_model.bin").exists()


def test_a_mirror_that_lists_no_files_is_asked_for_them_by_name(repository, caplog):
    (repository / "unlisted.flag").touch()
    folder = ModelFiles(NAME, None).folder
    for name in ("config.json", "generation_config.json", "tokenizer.json"):
        assert (folder / name).read_bytes() == (repository / name).read_bytes()
    assert "the hub lists no files" in caplog.text


def test_a_single_file_wins_over_an_index_as_in_a_folder(repository, make_llm):
    tensors = {}
    for shard in repository.glob("model-*.safetensors"):
        tensors |= {name: tensor[::-1].copy() for name, tensor in load_file(shard).items()}
    before = scores(make_llm(repository))
    save_file(tensors, repository / "model.safetensors")
    assert scores(make_llm(NAME)) == scores(make_llm(repository)) != before


@pytest.mark.parametrize("revision", [None, COMMIT])
def test_a_partial_snapshot_loads_offline(repository, make_llm, monkeypatch, revision):
    (repository / "merges.txt").write_text("#version: 0.2\n")
    folder = snapshot_download(NAME, ignore_patterns=["merges.txt"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert scores(make_llm(NAME, revision=revision)) == scores(make_llm(repository))
    shutil.rmtree(folder)
    with pytest.raises(ModelError, match="is not downloaded"):
        make_llm(NAME, revision=revision)


def test_a_model_that_cannot_fit_is_not_downloaded(repository, make_llm, tmp_path):
    with pytest.raises(ModelError, match="the weights need"):
        make_llm(NAME, hf_overrides={"vocab_size": 1 << 40})
    assert not [*(tmp_path / "cache").rglob("*.safetensors")]


def test_a_hub_name_is_an_update(make_llm, repository, sharded):
    llm = make_llm(sharded.folder, load_format="dummy")
    llm.update_weights(NAME)
    assert scores(llm) == scores(make_llm(sharded.folder))


def test_a_cached_commit_is_no_update_while_the_hub_is_down(
    make_llm, repository, sharded, monkeypatch
):
    (llm := make_llm(sharded.folder)).update_weights(NAME)
    for method in ("do_GET", "do_HEAD"):
        monkeypatch.setattr(Hub, method, lambda self: self.send_error(403))
    with pytest.raises(ModelError, match="cannot tell whether the cached mock/model"):
        llm.update_weights(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    llm.update_weights(NAME)
    assert scores(llm) == scores(make_llm(sharded.folder))


def test_a_hub_name_is_an_adapter(make_llm, repository, sharded):
    shutil.rmtree(repository)
    trained(sharded).save_pretrained(repository)
    expected = scores(make_llm(sharded.folder, lora_adapter=repository))
    (llm := make_llm(sharded.folder)).update_weights(NAME)
    assert scores(llm) == scores(make_llm(sharded.folder, lora_adapter=NAME)) == expected
