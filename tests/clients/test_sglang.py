import pytest
import sglang as sgl


@pytest.fixture
def backend(smollm2):
    return sgl.RuntimeEndpoint(smollm2)


def continued(backend, step, **options):
    @sgl.function
    def program(s):
        s += "The capital of France is"
        s += step

    return program.run(backend=backend, temperature=0, **options)


def test_gen_whole_and_streamed(backend):
    assert continued(backend, sgl.gen("city", stop="."))["city"] == " Paris"
    whole = continued(backend, sgl.gen("city", max_tokens=8, return_logprob=True))
    assert len(whole.get_meta_info("city")["output_token_logprobs"]) == 8
    assert "".join(continued(backend, sgl.gen("city", max_tokens=8), stream=True).text_iter()) == whole.text()


def test_gen_with_a_type_or_a_regex(backend):
    assert continued(backend, sgl.gen("is_so", dtype=bool))["is_so"] in ("True", "False")
    assert continued(backend, sgl.gen("city", regex=" (Paris|Rome)"))["city"] == " Paris"


def test_select(backend):
    step = sgl.select("city", [" London", " Paris", " a small cheese"])
    assert continued(backend, step)["city"] == " Paris"


def test_the_server_is_described_and_flushed(backend):
    assert backend.get_server_info()["max_total_num_tokens"] == 4096
    backend.flush_cache()


def test_a_batch_of_a_thousand_on_two_hundred_threads(tiny):
    @sgl.function
    def program(s, number):
        s += "A prefix that all of them share, long enough that the front end has it cached first. "
        s += number
        s += sgl.gen("rest", max_tokens=4, ignore_eos=True)

    batch = [{"number": str(number)} for number in range(1000)]
    states = program.run_batch(batch, backend=sgl.RuntimeEndpoint(tiny, api_key="secret"), num_threads=200)
    assert [state.get_meta_info("rest")["completion_tokens"] for state in states] == [4] * 1000
