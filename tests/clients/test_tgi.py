import asyncio

import huggingface_hub
import pytest
import text_generation
from text_generation.types import FinishReason, Grammar, Message

PROMPT = "The capital of France is"
QUESTION = {"role": "user", "content": "What is the capital of France?"}
ANSWER = "The capital of France is Paris."


def test_text_generation_whole_and_streamed(smollm2):
    client = text_generation.Client(smollm2, timeout=180)
    whole = client.generate(PROMPT, stop_sequences=["."], decoder_input_details=True, top_n_tokens=2)
    assert (whole.generated_text, whole.details.finish_reason) == (" Paris.", FinishReason.StopSequence)
    assert "".join(token.text for token in whole.details.prefill) == PROMPT

    events = list(client.generate_stream(PROMPT, stop_sequences=["."]))
    assert [event.token for event in events] == whole.details.tokens
    assert (events[-1].generated_text, events[-1].details.generated_tokens) == (" Paris.", 2)

    async def stream():
        events = text_generation.AsyncClient(smollm2, timeout=180).generate_stream(PROMPT, max_new_tokens=1)
        return [event.generated_text async for event in events]

    assert asyncio.run(stream()) == [" Paris"]


def test_text_generation_samples_constrains_and_refuses(smollm2):
    client = text_generation.Client(smollm2, timeout=180)
    assert len(client.generate(PROMPT, do_sample=True, best_of=2, max_new_tokens=2).details.best_of_sequences) == 1
    assert client.generate(PROMPT, grammar=Grammar(type="regex", value=" [0-9]{2}")).generated_text[1:].isdigit()
    with pytest.raises(text_generation.errors.ValidationError, match="watermark is not supported"):
        client.generate(PROMPT, watermark=True)
    with pytest.raises(text_generation.errors.ValidationError, match="maximum context length"):
        list(client.generate_stream(PROMPT, max_new_tokens=10**6))


def test_text_generation_chats(smollm2):
    client, messages = text_generation.Client(smollm2, timeout=180), [Message(**QUESTION)]
    assert client.chat(messages, temperature=0).choices[0].message.content == ANSWER
    # It cannot read the [DONE] that ends the stream, as TGI's too.
    chunks, text = client.chat(messages, temperature=0, stream=True), ""
    while not (choice := next(chunks).choices[0]).finish_reason:
        text += choice.delta.content
    assert text == ANSWER


def test_inference_client_generates(smollm2):
    client = huggingface_hub.InferenceClient(smollm2, provider="hf-inference")
    assert client.text_generation(PROMPT, max_new_tokens=2, return_full_text=True) == f"{PROMPT} Paris."
    assert list(client.text_generation(PROMPT, max_new_tokens=2, stream=True)) == [" Paris", "."]
    assert client.text_generation(PROMPT, max_new_tokens=2, details=True).details.finish_reason == "length"
    with pytest.raises(huggingface_hub.errors.ValidationError, match="typical_p is not supported"):
        client.text_generation(PROMPT, typical_p=0.5)
    assert client.health_check() and client.get_endpoint_info()["max_total_tokens"] == 4096


def test_inference_client_chats(smollm2, tiny):
    client = huggingface_hub.InferenceClient(base_url=smollm2)
    assert client.chat_completion([QUESTION], temperature=0).choices[0].message.content == ANSWER
    chunks = client.chat_completion([QUESTION], temperature=0, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == ANSWER
    keyed = huggingface_hub.InferenceClient(base_url=tiny, api_key="secret")
    assert keyed.chat_completion([QUESTION], max_tokens=1).usage.completion_tokens == 1
