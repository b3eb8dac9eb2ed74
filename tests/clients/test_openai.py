import json
from typing import Literal

import openai
import pydantic
import pytest

QUESTION = [{"role": "user", "content": [{"type": "text", "text": "What is the capital of France?"}]}]
ANSWER = "The capital of France is Paris."


class Capital(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    is_large: bool


class Trip(pydantic.BaseModel):
    to: Capital


@pytest.fixture
def client(smollm2):
    return openai.OpenAI(base_url=f"{smollm2}/v1", api_key="none", max_retries=0, _strict_response_validation=True)


def test_chat_whole_and_streamed(client):
    assert [model.id for model in client.models.list()] == ["small"]
    request = {"model": "small", "messages": QUESTION, "temperature": 0, "n": 2, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**request)
    assert [(choice.message.content, choice.finish_reason) for choice in whole.choices] == [(ANSWER, "stop")] * 2
    assert whole.choices[0].logprobs.content[0].token == "The"

    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    assert [(choice.message.role, choice.message.content) for choice in streamed.choices] == [("assistant", ANSWER)] * 2
    assert streamed.choices[1].logprobs == whole.choices[1].logprobs
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    assert streamed.usage.prompt_tokens_details.cached_tokens > 0


def test_completions_of_a_list_with_vllms_extras(client):
    prompts = ["The capital of France is", "The capital of Italy is"]
    extras = {"top_k": 1, "include_stop_str_in_output": True}
    answer = client.completions.create(model="small", prompt=prompts, stop=["Paris", "Rome"], extra_body=extras)
    assert [choice.text for choice in answer.choices] == [" Paris", " the city of Rome"]
    assert [choice.stop_reason for choice in answer.choices] == ["Paris", "Rome"]


def test_a_pydantic_model_is_parsed(client):
    answer = client.chat.completions.parse(model="small", messages=QUESTION, temperature=0, response_format=Capital)
    assert answer.choices[0].message.parsed.city == "Paris"


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "Trip"}}])
def test_a_forced_call_is_streamed_and_can_be_answered(client, choice):
    tools = [openai.pydantic_function_tool(Trip)]
    request = {"model": "small", "tools": tools, "temperature": 0, "parallel_tool_calls": False}
    with client.chat.completions.stream(**request, messages=QUESTION, tool_choice=choice) as stream:
        parts = [event.arguments_delta for event in stream if event.type == "tool_calls.function.arguments.delta"]
        final = stream.get_final_completion().choices[0]
    (call,) = final.message.tool_calls
    assert final.finish_reason == "tool_calls" and isinstance(call.function.parsed_arguments, Trip)
    assert len(parts) > 1 and json.loads("".join(parts)) == call.function.parsed_arguments.model_dump()

    history = [*QUESTION, final.message, {"role": "tool", "tool_call_id": call.id, "content": "booked"}]
    reply = client.chat.completions.create(**request, messages=history, tool_choice="none", max_completion_tokens=2)
    assert reply.choices[0].message.content


def test_errors_have_their_types(client, tiny):
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        client.completions.create(model="small", prompt="a", max_tokens=10**6, stream=True)
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="other", prompt="a")
    with pytest.raises(openai.AuthenticationError):
        openai.OpenAI(base_url=f"{tiny}/v1", api_key="wrong").models.list()
    assert openai.OpenAI(base_url=f"{tiny}/v1", api_key="secret").models.retrieve("tiny").id == "tiny"


def test_embeddings_in_base64_are_those_in_floats(embedder):
    create = openai.OpenAI(base_url=f"{embedder}/v1", api_key="none").embeddings.create
    packed = create(model="embedder", input=["the tide", "is in"], dimensions=5)
    plain = create(model="embedder", input="is in", dimensions=5, encoding_format="float")
    assert [len(item.embedding) for item in packed.data] == [5, 5]
    assert packed.data[1].embedding == pytest.approx(plain.data[0].embedding)
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        create(model="embedder", input="a " * 200)
