"""A server whose model is a GGUF file."""

import json
import shutil

from conformance_tests.kit.models.gguf_files import gguf_twin
from conformance_tests.kit.models.recipes import RECIPES
from fd_backends import SamplingParams

CHAT = [{"role": "user", "content": "the"}]
SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}


def test_it_chats_follows_a_schema_and_takes_another_file(serve, make_llm, models, tmp_path):
    def expected(file):
        params = SamplingParams(seed=1, max_tokens=8)
        return make_llm(file).chat(CHAT, params)[0].outputs[0].text

    def answer(**fields):
        return server.chat(**fields).json()["choices"][0]["message"]["content"]

    recipes = RECIPES["llama"], RECIPES["llama"].reseeded()
    old, new = (gguf_twin(models[recipe], ["Q8_0", "Q5_1"]).folder for recipe in recipes)
    shutil.copy(new, tmp_path / "new.gguf")
    server = serve(make_llm(old), weights_dir=tmp_path, api_keys=("k",))
    server.http.headers["authorization"] = "Bearer k"
    assert answer() == expected(old)
    tokens = server.http.post("/tokenize", json={"prompt": "the wörld"}).json()["tokens"]
    assert tokens == make_llm().get_tokenizer().encode("the wörld")
    format = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA, "strict": True}}
    assert json.loads(answer(response_format=format, max_tokens=200))["a"] in (True, False)

    missing = server.http.post("/v1/update_weights", json={"path": "newer.gguf"})
    assert "no folder or GGUF file under" in missing.json()["error"]["message"]
    assert server.http.post("/v1/update_weights", json={"path": "new.gguf"}).is_success
    assert answer() == expected(new) != expected(old)
