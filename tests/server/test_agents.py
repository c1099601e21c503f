"""A tool loop in each of two agent libraries, which call `/v1/responses`. Tracing is off."""

import asyncio

import openai
import pydantic
import pytest

CALL = '<tool_call>\n{"name": "lamp", "arguments": {"on": true}}\n</tool_call>'
TURNS = f"<think>It is dark.</think>{CALL}", '{"is_lit": true}'


class Room(pydantic.BaseModel):
    is_lit: bool


@pytest.fixture
def server(serve, make_llm, prompts):
    """It keeps each prompt's ids in `prompts`, and each path in `paths`."""
    paths = []

    class Wrapped:
        def __init__(self, app):
            self.app = app

        async def __call__(self, scope, receive, send):
            paths.append(scope.get("path"))
            await self.app(scope, receive, send)

    running = serve(make_llm(hf_overrides={"max_position_embeddings": 4096}), wrap=Wrapped)
    running.paths, running.prompts = paths, prompts
    return running


def lamp(on: bool) -> str:
    """Switch the lamp."""
    return f"the lamp is now {on}"


def client_of(server):
    return openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def check(server, answer):
    first, second = map(server.llm.engine.tokenizer.decode, server.prompts)
    assert answer == Room(is_lit=True) and server.paths[-2:] == ["/v1/responses"] * 2
    assert "Mind the room." in first and "Switch the lamp." in first
    assert '"arguments": {"on": true}' in second and "the lamp is now True" in second


@pytest.mark.parametrize("stream", [False, True])
def test_openai_agents(server, says, stream):
    import agents

    agents.set_tracing_disabled(True)
    says(*TURNS)

    async def main():
        async with client_of(server) as client:
            agent = agents.Agent(
                name="keeper",
                instructions="Mind the room.",
                tools=[agents.function_tool(lamp)],
                output_type=Room,
            )
            provider = agents.OpenAIProvider(openai_client=client)
            config = agents.RunConfig(model_provider=provider, tracing_disabled=True)
            if not stream:
                return await agents.Runner.run(agent, "Light it.", run_config=config)
            result = agents.Runner.run_streamed(agent, "Light it.", run_config=config)
            assert [event async for event in result.stream_events()]
            return result

    check(server, asyncio.run(main()).final_output)


@pytest.mark.parametrize("stream", [False, True])
def test_pydantic_ai(server, says, stream):
    import pydantic_ai
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    pydantic_ai.Agent.instrument_all(False)
    says(*TURNS)

    async def main():
        async with client_of(server) as client:
            agent = pydantic_ai.Agent(
                OpenAIResponsesModel("tiny", provider=OpenAIProvider(openai_client=client)),
                instructions="Mind the room.",
                tools=[lamp],
                output_type=pydantic_ai.NativeOutput(Room),
            )
            if not stream:
                return (await agent.run("Light it.")).output
            async with agent.run_stream("Light it.") as result:
                return await result.get_output()

    check(server, asyncio.run(main()))
