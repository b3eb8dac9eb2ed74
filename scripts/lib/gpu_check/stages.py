"""The stages, and the tests that each has on this machine."""

import json
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from . import outcomes, peer
from .bundle import Bundle
from .process import Command, run
from .report import Result, failed, skipped

# By name. Each is given its time limit, and gives None if it turns out to have nothing to check.
Tests = dict[str, Callable[[float], Result | None]]

# The benchmark measures the card's speed.
KERNEL_TESTS = ["--skip", "simulated", "--skip", "speed"]
ALONE = ["--exact", "--include-ignored", "--nocapture", "--quiet"]
# racecheck reports hazards in cuBLASLt's own kernels. Their names are mangled, or have one of these parts.
NOT_OURS = "kns=_Z,kns=nvjet,kns=xmma,kns=s16816,kns=s1688"
# Between them they have each kernel that Llama does not.
NEWER_MODELS = ["qwen3.5-27b", "gpt-oss-20b", "gemma-4-31b-nvfp4", "nemotron-3-nano", "deepseek-r1"]
KERNEL_TIME_FIELDS = {"operation", "weights", "rows", "variant", "microseconds", "rooflineMicroseconds", "isDefault"}


@dataclass
class Stage:
    tests: Callable[[Bundle], Tests]
    seconds_each: float
    # With the unpacking, under ten minutes.
    seconds: float = 560
    # Whether its tests may share a real card.
    is_parallel: bool = False
    # Whether running out of time skips a test, or fails it.
    is_best_effort: bool = False


def cannot_run(reason: str) -> Tests:
    return {"all": lambda _: skipped(reason)}


def rust_tests(bundle: Bundle, program: str, *filters: str) -> Tests:
    """A process for each, so that a sticky error or a hang takes no other test with it."""

    def test(name: str, seconds: float) -> Result:
        return outcomes.of_test(run([bundle.scratch / program, name, *ALONE], bundle.environment, seconds), seconds)

    return {name: partial(test, name) for name in bundle.tests_of(program, *filters)}


def real_size(bundle: Bundle) -> Tests:
    obstacle = bundle.torch_obstacle("transformers")
    return cannot_run(obstacle) if obstacle else rust_tests(bundle, "model-tests", "real_size::", "--ignored")


def sharing(bundle: Bundle) -> Tests:
    if bundle.report["card"]["count"] < 2:
        return cannot_run("there is only one card")
    return rust_tests(bundle, "model-tests", "sharing::")


def sanitized(tool: str, bundle: Bundle) -> Tests:
    toolkits = sorted(Path("/usr/local").glob("cuda*/bin"), reverse=True)
    sanitizer = shutil.which("compute-sanitizer", path=":".join([os.environ.get("PATH", ""), *map(str, toolkits)]))
    if not sanitizer:
        return cannot_run("compute-sanitizer is not installed")
    # The back end checks every call itself, and some fail by design.
    flags = ["--report-api-errors", "no"] if tool == "memcheck" else ["--kernel-name-exclude", NOT_OURS]
    wrapper = [sanitizer, "--tool", tool, "--error-exitcode", "99", "--print-limit", "10", *flags]

    def test(name: str, seconds: float) -> Result | None:
        outcome = run([*wrapper, bundle.scratch / "kernel-tests", name, *ALONE], bundle.environment, seconds)
        return outcomes.of_sanitized_test(outcome, seconds)

    return {name: partial(test, name) for name in bundle.tests_of("kernel-tests", *KERNEL_TESTS)}


def run_benchmark(bundle: Bundle, command: Command, seconds: float) -> tuple[Result, object]:
    """Its tables are shown as they come. Also gives the JSON that it wrote, if any."""
    file = bundle.scratch / "figures.json"
    file.unlink(missing_ok=True)
    result = outcomes.of_program(run([*command, "--json", file], bundle.environment, seconds, echo=True), seconds)
    if result["verdict"] != "failed":
        del result["output"]
    try:
        return result, json.loads(file.read_text())
    except (OSError, ValueError):
        return result | failed("it wrote no figures") if result["verdict"] == "passed" else result, None


def roofline(bundle: Bundle) -> Tests:
    def test(model: list[str], seconds: float) -> Result:
        command: Command = [bundle.scratch / "kernel-benchmark", bundle.scratch / model[0], *model[1:]]
        result, times = run_benchmark(bundle, command, seconds)
        if isinstance(times, list) and times and all(KERNEL_TIME_FIELDS <= row.keys() for row in times):
            return result | Result(details={"kernels": times})
        if result["verdict"] != "passed":
            return result
        return failed(f"its figures are not rows with {', '.join(sorted(KERNEL_TIME_FIELDS))}")

    if bundle.is_simulated:
        return {"kernels": partial(test, ["tests/reference/tiny/awq", "--quick"])}
    newer = {name: [f"tests/models/{name}", "--quick"] for name in NEWER_MODELS}
    models = {"kernels": ["tests/models/llama-3-8b-instruct"]} | newer
    return {name: partial(test, model) for name, model in models.items()}


def benchmark(bundle: Bundle, of_families: bool = False) -> Tests:
    def test(scenario: str, seconds: float) -> Result:
        context = str(bundle.report["card"]["contextBytes"])
        command: Command = [bundle.scratch / "benchmark", scenario, "--context-bytes", context]
        result, written = run_benchmark(bundle, command, seconds)
        if isinstance(written, dict):
            result |= Result(figures=written["figures"], details=written["details"])
        return result

    # A family's scenario is named by its model's folder.
    scenarios = [name for name in bundle.tests_of("benchmark") if ("/" in name) == of_families]
    return {Path(scenario).name: partial(test, scenario) for scenario in scenarios}


def against_a_peer(bundle: Bundle) -> Tests:
    # Unless the report has them, the figures that the peer is set beside are measured first.
    first = {} if peer.our_result(bundle) else {"targets": benchmark(bundle)["targets"]}
    return first | {"peer": partial(peer.measure, bundle)}


# What matters most comes first, for a card that is had only for a while.
STAGES = {
    "kernels": Stage(lambda bundle: rust_tests(bundle, "kernel-tests", *KERNEL_TESTS), 120, is_parallel=True),
    "real-size": Stage(real_size, 240),
    "benchmark": Stage(benchmark, 300),
    "families": Stage(partial(benchmark, of_families=True), 180),
    "roofline": Stage(roofline, 540),
    "peer": Stage(against_a_peer, 540),
    "models": Stage(lambda bundle: rust_tests(bundle, "model-tests", "kept_weights::on_any_card", "accuracy::"), 240),
    "sharing": Stage(sharing, 240),
    "memcheck": Stage(partial(sanitized, "memcheck"), 90, 240, is_parallel=True, is_best_effort=True),
    "racecheck": Stage(partial(sanitized, "racecheck"), 90, 240, is_parallel=True, is_best_effort=True),
}
