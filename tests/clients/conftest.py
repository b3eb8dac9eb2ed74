"""The servers that the clients talk to. scripts/test-clients runs these tests."""

import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest

PROGRAM = os.environ["PLIMSOLL_PROGRAM"]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = Path(__file__).parents[1] / "reference/tiny/one-kv-head-f16-tied"
PATIENCE = 180

os.environ["no_proxy"] = os.environ["NO_PROXY"] = "127.0.0.1," + os.environ.get("NO_PROXY", "")


@contextmanager
def serve(model: str | Path, *flags: str) -> Iterator[str]:
    """Gives the server's URL once it serves."""
    command = [PROGRAM, "serve", str(model), "--device", "cpu", "--port", "0", "--admin-port", "0", *flags]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as server:
        try:
            deadline = time.monotonic() + PATIENCE
            while not (url := re.search(r"serving .* at (http://[\d.:]+)\s", text := Path(log.name).read_text())):
                assert server.poll() is None and time.monotonic() < deadline, text
                time.sleep(0.05)
            yield url[1]
        finally:
            server.terminate()


@pytest.fixture(scope="session")
def smollm2_folder() -> str:
    return subprocess.run([PROGRAM, "pull", SMOLLM2], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


@pytest.fixture(scope="session")
def smollm2(smollm2_folder: str) -> Iterator[str]:
    with serve(smollm2_folder, "--served-name", "small", "--kv-tokens", "4096") as url:
        yield url


@pytest.fixture(scope="session")
def tiny() -> Iterator[str]:
    """A fast model of noise, with little room, behind the key `secret`."""
    with serve(TINY, "--served-name", "tiny", "--max-sequences", "16", "--api-key", "secret") as url:
        yield url


@pytest.fixture(scope="session")
def embedder() -> Iterator[str]:
    with serve(TINY.parents[1] / "retrieval/bert-dense", "--served-name", "embedder") as url:
        yield url


@pytest.fixture(scope="session")
def agent() -> Iterator[str]:
    """Given tools, it reasons and calls `tide` for Hull. Given the result, or no tools, it says `agent_script.ANSWER`."""
    folder = subprocess.check_output([os.environ["PLIMSOLL_AGENT_CHECKPOINT"]], text=True).strip()
    try:
        with serve(folder, "--served-name", "agent") as url:
            yield url
    finally:
        shutil.rmtree(folder)
