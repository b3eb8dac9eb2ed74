"""Agent frameworks with their default settings, each through a streamed tool loop, a typed answer and an overflow."""

import asyncio
import json

import agents
import litellm
import openai
import pydantic_ai
import pytest
from agent_script import ANSWER, QUESTION, TOO_LONG, Port, Tide, tide
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

TIDE = Tide(port="Hull", metres=4)


@pytest.fixture(autouse=True)
def addresses(agent, monkeypatch):
    for name, url in {"OPENAI": f"{agent}/v1", "ANTHROPIC": agent}.items():
        monkeypatch.setenv(f"{name}_BASE_URL", url)
        monkeypatch.setenv(f"{name}_API_KEY", "none")


def test_openai_agents():
    async def run(question, **settings):
        agent = agents.Agent(name="pilot", model="agent", tools=[agents.function_tool(tide)], **settings)
        result = agents.Runner.run_streamed(agent, question)
        async for _ in result.stream_events():
            pass
        results = [item.output for item in result.new_items if item.type == "tool_call_output_item"]
        return results, result.final_output

    async def run_all():
        assert await run(QUESTION) == ([tide("Hull")], ANSWER)
        assert await run(QUESTION, output_type=Tide) == ([tide("Hull")], TIDE)
        with pytest.raises(openai.BadRequestError, match="prompt is too long"):
            await run(TOO_LONG)

    asyncio.run(run_all())


@pytest.mark.parametrize("settings", [{}, {"use_responses_api": True}])
def test_langchain(settings):
    model, look_up = ChatOpenAI(model="agent", **settings), tool(tide)

    def stream(messages):
        first, *rest = model.bind_tools([look_up]).stream(messages)
        return sum(rest, first)

    called = stream([HumanMessage(QUESTION)])
    (result,) = map(look_up.invoke, called.tool_calls)
    assert (result.content, stream([HumanMessage(QUESTION), called, result]).text) == (tide("Hull"), ANSWER)
    assert model.with_structured_output(Tide).invoke(QUESTION) == TIDE
    with pytest.raises(ContextOverflowError):
        model.invoke(TOO_LONG)


@pytest.mark.parametrize("model", ["openai/agent", "anthropic/agent"])
def test_litellm(model):
    tools = [{"type": "function", "function": {"name": "tide", "parameters": Port.model_json_schema()}}]
    asked = {"role": "user", "content": QUESTION}

    def stream(*messages):
        chunks = list(litellm.completion(model, list(messages), tools=tools, stream=True))
        return litellm.stream_chunk_builder(chunks).choices[0].message

    called = stream(asked)
    (call,) = called.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": tide(**json.loads(call.function.arguments))}
    assert (result["content"], stream(asked, called, result).content) == (tide("Hull"), ANSWER)
    typed = litellm.completion(model, [asked], response_format=Tide)
    assert Tide.model_validate_json(typed.choices[0].message.content) == TIDE
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(model, [{"role": "user", "content": TOO_LONG}])


@pytest.mark.parametrize("model", ["openai-chat:agent", "openai-responses:agent", "anthropic:agent"])
def test_pydantic_ai(model):
    async def run_all():
        async with pydantic_ai.Agent(model, tools=[tide]).run_stream(QUESTION) as result:
            assert await result.get_output() == ANSWER
        assert tide("Hull") in result.all_messages_json().decode()
        assert (await pydantic_ai.Agent(model, output_type=Tide).run(QUESTION)).output == TIDE
        with pytest.raises(pydantic_ai.ModelHTTPError, match="prompt is too long"):
            await pydantic_ai.Agent(model).run(TOO_LONG)

    asyncio.run(run_all())
