"""Runs the benchmark's headline workloads on vLLM or SGLang, or failing those on PyTorch."""

import json
import shutil
import socket
import statistics
import time
import urllib.request
from collections.abc import Callable
from functools import partial
from pathlib import Path

from . import outcomes
from .bundle import Bundle
from .process import Command, Process, run
from .report import Json, Result, failed, skipped

# Their random weights are called dummy. Each request is new to our prefix cache, so they need none.
SERVERS = {
    "vLLM": ("vllm", "-m vllm.entrypoints.openai.api_server --no-enable-prefix-caching --max-num-seqs 256 --model"),
    "SGLang": ("sglang", "-m sglang.launch_server --disable-radix-cache --model-path"),
}
# Or they would report their use, and look for the machine's address on the network.
OFFLINE = {"DO_NOT_TRACK": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "SGLANG_HOST_IP": "127.0.0.1"}
MOST_SECONDS_TO_START = 240

# Its name, and for each workload the streams that it ran and their rate.
Measured = tuple[str, list[tuple[int, float]]]


class PeerFailed(Exception):
    def __init__(self, reason: str, lines: list[str]) -> None:
        self.result = failed(reason) | Result(output=outcomes.excerpt(lines))


def our_result(bundle: Bundle) -> Result | None:
    """The benchmark's scenario `targets`, from either stage that runs it."""
    stages = [stage for name, stage in bundle.report["stages"].items() if name in ("benchmark", "peer")]
    results = (stage["tests"].get("targets", {}) for stage in stages)
    return next((result for result in results if result.get("verdict") == "passed"), None)


def write_model(bundle: Bundle, config: Json) -> Path:
    """The config, with a tokenizer that has a text for every id."""
    model, tiny = bundle.scratch / "peer-model", bundle.scratch / "tests/reference/tiny/awq"
    model.mkdir(exist_ok=True)
    (model / "config.json").write_text(json.dumps(config))
    shutil.copy(tiny / "tokenizer_config.json", model)
    settings = json.loads((model / "tokenizer_config.json").read_text())
    (model / "tokenizer_config.json").write_text(json.dumps(settings | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    tokenizer = json.loads((tiny / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab |= {f"Ġt{token}": token for token in range(len(vocab), config["vocab_size"])}
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    return model


def is_healthy(url: str) -> bool:
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/health", timeout=5):
            return True
    except OSError:
        return False


def bench(bundle: Bundle, url: str, workload: Json, deadline: float) -> float:
    """With the same client as our own figures."""
    streams, prompt, output = (str(workload[name]) for name in ("streams", "prompt", "output"))
    flags = ["--sequence-length", prompt, "--decode-length", output, "--batch-size", streams, "--requests", streams]
    command: Command = [bundle.scratch / "plimsoll", "bench", "--json", "--url", url, *flags]
    outcome = run(command, bundle.environment | {"RUST_LOG": "off"}, deadline - time.monotonic())
    if outcome.code != 0:
        raise PeerFailed("plimsoll bench did not finish on it", outcome.lines)
    summary = json.loads("\n".join(outcome.lines))["results"][0]
    if summary["warnings"]:
        raise PeerFailed("it did other work than was asked for", summary["warnings"])
    return float(summary["promptTokensPerSecond" if workload["output"] == 1 else "outputTokensPerSecond"])


def on_server(bundle: Bundle, name: str, model: Path, workloads: list[Json], deadline: float) -> Measured:
    package, arguments = SERVERS[name]
    script = f"import importlib.metadata as m; print(m.version('{package}'))"
    version = run([bundle.python, "-c", script], bundle.plain_environment, 30)
    if version.code != 0:
        raise PeerFailed("it is not installed", [])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url, flags = f"http://127.0.0.1:{port}", f"--load-format dummy --host 127.0.0.1 --port {port}"
    command: Command = [bundle.python, *arguments.split(), model, *flags.split()]
    with Process(command, bundle.plain_environment | OFFLINE) as server:
        ready_by = min(deadline, time.monotonic() + MOST_SECONDS_TO_START)
        while not is_healthy(url):
            if server.wait(0.5) is not None or time.monotonic() > ready_by:
                raise PeerFailed("it did not start", server.lines())
        runs = [[bench(bundle, url, it, deadline) for _ in range(3 if it["streams"] == 1 else 1)] for it in workloads]
    rates = [(workload["streams"], statistics.median(own)) for workload, own in zip(workloads, runs, strict=True)]
    return f"{name} {version.lines[-1]}", rates


def on_pytorch(bundle: Bundle, flags: list[str], model: Path, workloads: list[Json], deadline: float) -> Measured:
    script, device = bundle.scratch / "tests/benches/card/pytorch.py", "cpu" if bundle.is_simulated else "cuda"
    file = bundle.scratch / "peer.json"
    command: Command = [bundle.python, script, model, device, json.dumps(workloads), file, *flags]
    outcome = run(command, bundle.plain_environment, deadline - time.monotonic())
    if outcome.code != 0:
        raise PeerFailed("it ran out of time" if outcome.code is None else "it failed", outcome.lines)
    written = json.loads(file.read_text())
    return written["name"], written["rates"]


def compare(ours: list[Json], measured: Measured, passed_over: Json) -> Result:
    name, rates = measured
    print(f"    Beside {name}\n    {'tokens/s':<44}{'Plimsoll':>10}{'peer':>10}{'ratio':>8}")
    figures = []
    for our, (streams, rate) in zip(ours, rates, strict=True):
        fewer = f"  (it had room for {streams} streams)" if streams != our["workload"]["streams"] else ""
        print(f"    {our['name']:<44}{our['value']:>10.1f}{rate:>10.1f}{our['value'] / rate:>8.2f}{fewer}")
        workload = our["workload"] | {"streams": streams}
        figures.append({"name": name, "value": rate, "unit": our["unit"], "key": our["key"], "workload": workload})
    return Result(verdict="passed", figures=figures, details={"peer": name, "passedOver": passed_over})


def measure(bundle: Bundle, seconds: float) -> Result:
    deadline, result = time.monotonic() + seconds, our_result(bundle)
    if result is None:
        return skipped("the benchmark has no figures to set it beside")
    ours = [figure for figure in result["figures"] if "key" in figure]
    model, workloads = write_model(bundle, result["details"]["config"]), [figure["workload"] for figure in ours]
    peers: dict[str, Callable[[Path, list[Json], float], Measured]] = {
        it: partial(on_server, bundle, it) for it in SERVERS
    }
    if not (obstacle := bundle.torch_obstacle()):
        # That takes Triton and a C compiler. Beside the simulated GPU, torch has only the CPU.
        if not bundle.is_simulated:
            peers["PyTorch with torch.compile"] = partial(on_pytorch, bundle, ["--compile"])
        peers["PyTorch"] = partial(on_pytorch, bundle, [])

    passed_over: Json = {}
    for name, peer in peers.items():
        try:
            return compare(ours, peer(model, workloads, deadline), passed_over)
        except PeerFailed as failure:
            passed_over[name] = failure.result
            print(f"    SKIPPED {name}: {failure.result['reason']}")
    # The last resort is this project's own script, so its failure is the check's.
    result = skipped(f"no vLLM or SGLang ran, and {obstacle}") if obstacle else passed_over["PyTorch"]
    return result | Result(details={"passedOver": passed_over})
