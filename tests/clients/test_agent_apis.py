"""OpenAI's and Anthropic's clients, each through a streamed tool loop, a typed answer and an overflow."""

import anthropic
import openai
import pytest
from agent_script import ANSWER, QUESTION, REASONING, TOO_LONG, Port, Tide, tide

ASKED = {"role": "user", "content": QUESTION}
UNMET = {"type": "json_schema", "schema": {"not": {"required": ["metres"]}}}


@pytest.fixture
def gpt(agent):
    return openai.OpenAI(base_url=f"{agent}/v1", api_key="none", _strict_response_validation=True)


@pytest.fixture
def claude(agent):
    return anthropic.Anthropic(base_url=agent, api_key="none", _strict_response_validation=True)


def test_chat_calls_a_strict_tool_and_then_answers_in_its_format(gpt):
    request = {"model": "agent", "tools": [openai.pydantic_function_tool(Port, name="tide")], "response_format": Tide}
    with gpt.chat.completions.stream(**request, messages=[ASKED]) as stream:
        called = stream.get_final_completion().choices[0].message
    (call,) = called.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": tide(call.function.parsed_arguments.port)}
    answer = gpt.chat.completions.parse(**request, messages=[ASKED, called, result])
    assert answer.choices[0].message.parsed == Tide(port="Hull", metres=4)


def test_responses_calls_a_strict_tool_and_then_answers_in_its_format(gpt):
    request = {"model": "agent", "tools": [openai.pydantic_function_tool(Port, name="tide")], "text_format": Tide}
    with gpt.responses.stream(**request, input=[ASKED]) as stream:
        reasoning, call = stream.get_final_response().output
    assert (reasoning.content[0].text, call.parsed_arguments) == (REASONING, Port(port="Hull"))

    result = {"type": "function_call_output", "call_id": call.call_id, "output": tide("Hull")}
    with gpt.responses.stream(**request, input=[ASKED, reasoning, call, result]) as stream:
        assert "".join(event.delta for event in stream if event.type == "response.output_text.delta") == ANSWER
    answer = gpt.responses.parse(**request, input=[ASKED, reasoning, call, result])
    assert answer.output_parsed == Tide(port="Hull", metres=4)
    assert gpt.responses.create(model="agent", input=[ASKED, *answer.output, ASKED]).output_text == ANSWER


def test_the_errors_of_responses_are_raised(gpt):
    with pytest.raises(openai.BadRequestError, match="prompt is too long"):
        gpt.responses.create(model="agent", input=TOO_LONG, stream=True)
    with pytest.raises(openai.APIError, match="misses its schema"):
        list(gpt.responses.create(model="agent", input=QUESTION, text={"format": UNMET | {"name": "a"}}, stream=True))


def test_messages_streams_a_tool_loop(claude):
    tools = [{"name": "tide", "input_schema": Port.model_json_schema()}]
    request = {"model": "agent", "tools": tools, "thinking": {"type": "adaptive"}}
    with claude.messages.stream(**request, messages=[ASKED], max_tokens=100) as stream:
        called = stream.get_final_message()
    thinking, call = called.content
    assert (thinking.thinking, call.input, called.stop_reason) == (REASONING, {"port": "Hull"}, "tool_use")

    result = {"type": "tool_result", "tool_use_id": call.id, "content": tide(**call.input)}
    messages = [ASKED, {"role": "assistant", "content": called.content}, {"role": "user", "content": [result]}]
    with claude.messages.stream(**request, messages=messages, max_tokens=100) as stream:
        assert "".join(stream.text_stream) == ANSWER
        usage = stream.get_final_message().usage
    counted = claude.messages.count_tokens(**request, messages=messages)
    assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens


def test_messages_gives_a_typed_answer(claude):
    answer = claude.messages.parse(model="agent", messages=[ASKED], max_tokens=100, output_format=Tide)
    assert (answer.parsed_output, answer.stop_reason) == (Tide(port="Hull", metres=4), "end_turn")


def test_the_errors_of_messages_are_raised(claude, tiny):
    request = {"model": "agent", "max_tokens": 100}
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        claude.messages.create(**request, messages=[{"role": "user", "content": TOO_LONG}])
    with pytest.raises(anthropic.APIStatusError, match="misses its schema"):
        list(claude.messages.create(**request, messages=[ASKED], output_config={"format": UNMET}, stream=True))
    with pytest.raises(anthropic.AuthenticationError):
        anthropic.Anthropic(base_url=tiny, api_key="wrong").messages.create(**request, messages=[ASKED])
