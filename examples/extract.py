"""Structured extraction: every reply that ends with "stop" parses into the pydantic model."""

from typing import Literal

from pydantic import BaseModel, Field

from fd_backends import LLM, GuidedDecodingParams, SamplingParams


class Person(BaseModel, extra="forbid"):
    """The fields to extract. The reply must be JSON that fits this model."""

    name: str = Field(max_length=30)
    age: int = Field(ge=0, le=120)
    job: Literal["baker", "pilot", "teacher"]


texts = ["Mira is a pilot. She is 41 years old.", "Tom, aged 29, works as a baker."]
chats = [
    [{"role": "user", "content": f"{text} Give the name, age and job as JSON."}] for text in texts
]
params = SamplingParams(
    max_tokens=80, temperature=0, guided_decoding=GuidedDecodingParams(json=Person)
)

with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    for result in llm.chat(chats, params):
        reply = result.outputs[0]
        if reply.finish_reason == "stop":
            print(repr(Person.model_validate_json(reply.answer)))
        else:
            print(f"unfinished ({reply.error or reply.finish_reason}): {reply.text}")
