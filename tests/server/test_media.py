"""An image or a sound is refused by name, whichever way it comes."""

import pytest

from fd_backends import InvalidRequestError

PARTS = [
    ("image_url", {"type": "image_url", "image_url": {"url": "data:,"}}),
    ("input_image", {"type": "input_image", "image_url": "data:,"}),
    ("input_audio", {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}),
    ("image", {"type": "image", "image": "a.png", "text": "A caption."}),
    ("video", {"type": "video", "path": "a.mp4"}),
]


@pytest.mark.parametrize("role", ["user", "tool"])
@pytest.mark.parametrize(("name", "part"), PARTS, ids=[name for name, _ in PARTS])
def test_a_part_is_refused_by_its_type(tiny, name, part, role):
    messages = [{"role": role, "content": [{"type": "text", "text": "See:"}, part]}]
    said = f"a part of type '{name}' is not supported"
    with pytest.raises(InvalidRequestError, match=said):
        tiny.llm.chat(messages)
    result = {"type": "function_call_output", "call_id": "1", "output": [part]}
    for route, body in {
        "/v1/chat/completions": {"messages": messages},
        "/tokenize": {"messages": messages},
        "/v1/responses": {"input": messages if role == "user" else [result]},
    }.items():
        response = tiny.http.post(route, json=body)
        assert response.status_code == 400 and said in response.json()["error"]["message"], route


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("images", {"content": "See:", "images": ["a.png"]}),
        ("audio", {"content": [{"audio": "a"}]}),
    ],
)
def test_media_without_a_type_are_refused_by_their_key(tiny, name, fields):
    with pytest.raises(InvalidRequestError, match=f"'{name}' is not supported"):
        tiny.llm.chat([{"role": "user", **fields}])
    assert name in tiny.chat(messages=[{"role": "user", **fields}]).json()["error"]["message"]
