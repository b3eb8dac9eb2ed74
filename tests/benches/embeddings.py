"""Races all-MiniLM-L6-v2 in Plimsoll against ONNX Runtime and OpenVINO, on 2 threads and texts of mixed length.

usage: embeddings.py PLIMSOLL
"""

import base64
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnxruntime
import openvino
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
EXPORTED = "Xenova/all-MiniLM-L6-v2"
THREADS = 2
TEXTS = 256
# What sentence-transformers does: it sorts by length, and pads each batch.
BATCH = 32
LONGEST = 256

Embed = Callable[[list[str]], np.ndarray]
Forward = Callable[[dict[str, np.ndarray]], np.ndarray]


def mixed_texts() -> list[str]:
    """From a few words to a long paragraph, with more short ones than long."""
    pages = sorted((Path(__file__).parents[2] / "docs").rglob("*.md"))
    words = re.findall(r"\b[a-z]{2,9}\b", " ".join(page.read_text(encoding="utf-8") for page in pages))
    chance = random.Random(1)
    return [" ".join(chance.choices(words, k=round(5 * 36 ** chance.random()))) for _ in range(TEXTS)]


def in_batches(forward: Forward) -> Embed:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(LONGEST)

    def embed(texts: list[str]) -> np.ndarray:
        order, sums = np.argsort([len(text) for text in texts]), []
        for start in range(0, len(texts), BATCH):
            encoded = tokenizer.encode_batch([texts[index] for index in order[start : start + BATCH]])
            ids, mask = np.array([it.ids for it in encoded]), np.array([it.attention_mask for it in encoded])
            states = forward({"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
            sums.append(np.einsum("btd,bt->bd", states, mask.astype(np.float32)))
        vectors = np.concatenate(sums)[np.argsort(order)]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


def peers() -> dict[str, Embed]:
    file, options = hf_hub_download(EXPORTED, "onnx/model.onnx"), onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(file, options)
    compiled = openvino.Core().compile_model(file, "CPU", {"INFERENCE_NUM_THREADS": THREADS})
    return {
        "ONNX Runtime": in_batches(lambda inputs: session.run(None, inputs)[0]),
        "OpenVINO": in_batches(lambda inputs: compiled(inputs)[0]),
    }


@contextmanager
def served(program: str) -> Iterator[Embed]:
    command = [program, "serve", MODEL, "--device=cpu", f"--threads={THREADS}", "--port=0", "--admin-port=0"]
    with tempfile.NamedTemporaryFile("w+") as log, subprocess.Popen(command, stderr=log) as server:
        try:
            while not (found := re.search(r"serving .* at (\S+)", Path(log.name).read_text(encoding="utf-8"))):
                if server.poll() is not None:
                    sys.exit(Path(log.name).read_text(encoding="utf-8"))
                time.sleep(0.1)
            url = f"{found[1]}/v1/embeddings"

            def embed(texts: list[str]) -> np.ndarray:
                body = json.dumps({"input": texts, "encoding_format": "base64"}).encode()
                with urllib.request.urlopen(url, body) as response:
                    items = json.load(response)["data"]
                return np.array([np.frombuffer(base64.b64decode(it["embedding"]), np.float32) for it in items])

            yield embed
        finally:
            server.terminate()


def rate(embed: Embed, texts: list[str]) -> float:
    # The last engine's threads spin for a moment.
    time.sleep(0.5)
    start = time.perf_counter()
    embed(texts)
    return len(texts) / (time.perf_counter() - start)


def main(program: str) -> None:
    texts, runs = mixed_texts(), int(os.environ.get("RUNS", "7"))
    with served(program) as ours:
        engines, wanted = {"Plimsoll": ours, **peers()}, ours(texts)
        for name, embed in engines.items():
            if np.sum(embed(texts) * wanted, axis=1).min() < 0.999:
                sys.exit(f"{name} and Plimsoll do not serve the same model")
        rounds = [[rate(embed, texts) for embed in engines.values()] for _ in range(runs)]
    print(f"{MODEL} on {THREADS} threads: texts/s, as the median of {runs} runs and their range")
    medians = [statistics.median(rates) for rates in zip(*rounds)]
    for name, median, rates in zip(engines, medians, zip(*rounds)):
        print(f"{name:<14}{median:>5.0f} ({min(rates):.0f} to {max(rates):.0f})")
    print(f"{medians[0] / max(medians[1:]):.2f} times the faster peer, for a target of 1.2")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
