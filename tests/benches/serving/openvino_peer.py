"""Times OpenVINO GenAI, which has no server, in this process.

usage: openvino_peer.py FILE.gguf THREADS CLIENTS PROMPT OUTPUT TEXT

It prints 12 tokens that follow TEXT, in JSON. Then it runs the work for each line of its input, and prints the seconds.
"""

import json
import sys
import time

import numpy as np
import openvino
import openvino_genai as genai

BLOCK = 32


def greedy(tokens: int) -> genai.GenerationConfig:
    return genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True, apply_chat_template=False)


def race(file: str, threads: int, clients: int, prompt: int, output: int, text: str) -> None:
    # The fastest of the settings tried that keep 16 bits.
    scheduler = genai.SchedulerConfig()
    scheduler.max_num_batched_tokens = 1024
    scheduler.num_kv_blocks = clients * ((prompt + output) // BLOCK + 2)
    has_bf16 = "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    settings = {"INFERENCE_NUM_THREADS": threads, "KV_CACHE_PRECISION": "bf16" if has_bf16 else "f16"}
    pipeline = genai.ContinuousBatchingPipeline(file, scheduler, "CPU", settings)
    (answer,) = pipeline.generate([text], [greedy(12)])
    print(json.dumps(answer.m_generation_ids[0]), flush=True)

    random = np.random.default_rng()
    for _ in sys.stdin:
        prompts = [openvino.Tensor(random.integers(256, 2048, (1, prompt))) for _ in range(clients)]
        start = time.perf_counter()
        results = pipeline.generate(prompts, [greedy(output)] * clients)
        seconds = time.perf_counter() - start
        if any(len(result.m_generation_ids[0]) != output for result in results):
            sys.exit("an answer is short")
        print(seconds, flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 7:
        sys.exit(__doc__)
    threads, clients, prompt, output = map(int, sys.argv[2:6])
    race(sys.argv[1], threads, clients, prompt, output, sys.argv[6])
