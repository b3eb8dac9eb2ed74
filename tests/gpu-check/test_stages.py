"""The stages pass on a healthy simulated GPU, and say what they could not do."""

import subprocess
from pathlib import Path

from gpu_check import report
from gpu_check.stages import STAGES
from harness import REPO, SIMULATOR, Check


def test_every_stage_runs_into_one_report(healthy: Check) -> None:
    whole, verdicts = healthy.report(), healthy.verdicts()
    assert whole["card"]["name"] == "Simulated GPU sm_80" and whole["driver"]["cuda"] == "12.8"
    assert whole["build"]["commit"] and verdicts.keys() == STAGES.keys()
    assert [verdicts[name] for name in ("real-size", "benchmark", "families", "roofline", "peer")] == ["passed"] * 5
    assert verdicts["kernels"] == "partial" and not healthy.results("kernels", "skipped")
    assert len(healthy.results("kernels", "passed")) > 10 and len(healthy.results("real-size", "passed")) == 4


def test_what_cannot_run_is_skipped_aloud(healthy: Check) -> None:
    verdicts = healthy.verdicts()
    assert [verdicts[name] for name in ("models", "sharing", "memcheck", "racecheck")] == ["partial"] * 2 + [
        "skipped"
    ] * 2
    assert all("smollm2" in name or "real_embedders" in name for name in healthy.results("models", "skipped"))
    assert all("there are not" in result["reason"] for result in healthy.results("sharing", "skipped").values())
    assert healthy.printed.endswith("Passed: peer\nSKIPPED: memcheck racecheck\n")


def test_without_torch_the_real_size_is_skipped(check: Check) -> None:
    check.install("bare-python", '#!/bin/sh\nexec python3 -S "$@"\n')
    check.environment["PLIMSOLL_TEST_PYTHON"] = "bare-python"
    assert check.run("real-size sharing") == 0
    assert check.verdicts() == {"real-size": "skipped", "sharing": "skipped"}
    assert "it needs torch and transformers" in check.printed and "Passed" not in check.printed


def test_the_benchmark_covers_each_format_and_the_peer_is_named(healthy: Check) -> None:
    figures = report.figures(healthy.report(), "benchmark")
    for words in ["top-p", "4 bits: decode", "int8: decode", "fp8 cache: decode", "one after", "graphs", "2 GPUs"]:
        assert any(words in figure["name"] and figure["value"] > 0 for figure in figures), words
    ours, peers = [it for it in figures if "key" in it], report.figures(healthy.report(), "peer")
    assert [it["key"] for it in ours] == ["oneStream", "prefill", "manyStreams"] and all(it["target"] for it in ours)
    assert [it["workload"] for it in peers] == [it["workload"] for it in ours]
    assert all(it["name"].startswith("PyTorch") and it["value"] > 0 for it in peers)


def test_the_report_has_each_kernels_time_and_what_the_server_chose(healthy: Check) -> None:
    times = healthy.results("roofline", "passed")["kernels"]["details"]["kernels"]
    assert all(row["microseconds"] > 0 for row in times) and {row["isDefault"] for row in times} == {True, False}
    kernels = healthy.results("benchmark", "passed")["targets"]["details"]["16 bits"]["kernels"]
    assert kernels["selfTest"]["passed"] > 0 and kernels["choices"] and kernels["warnings"] == []


def test_an_installed_server_is_the_peer_and_one_that_cannot_start_is_passed_over(check: Check) -> None:
    for package in ("vllm", "sglang"):
        check.install(f"{package}-9.9.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {package}\nVersion: 9.9\n")
    check.install("vllm/entrypoints/openai/api_server.py", "raise SystemExit('no kernels for this card')")
    check.install(
        "sglang/launch_server.py",
        "import os, sys\n"
        "flags = dict(zip(sys.argv, sys.argv[1:]))\n"
        "program = os.path.dirname(flags['--model-path']) + '/plimsoll'\n"
        "serve = 'plimsoll serve --device cpu --random-weights --admin-port 0 --port'.split()\n"
        "os.execv(program, [*serve, flags['--port'], flags['--model-path']])",
    )
    assert check.run("peer") == 0
    details = check.results("peer", "passed")["peer"]["details"]
    assert details["peer"] == "SGLang 9.9" and details["passedOver"]["vLLM"]["output"] == ["no kernels for this card"]


def test_cuda_13s_libraries_are_found_in_a_wheel_with_no_nvidia_smi(check: Check) -> None:
    libraries = Path(subprocess.check_output([SIMULATOR, "--cuda", "13", "--libraries"], text=True).strip())
    driver, wheel, older = (check.folder / it for it in ("driver", "site/nvidia/cu13/lib", "site/nvidia/cublas/lib"))
    for folder in (driver, wheel, older):
        folder.mkdir(parents=True)
    for file in libraries.iterdir():
        ((driver if file.name == "libcuda.so.1" else wheel) / file.name).symlink_to(file)
    (older / "libcublasLt.so.12").touch()
    check.environment = {
        "LD_LIBRARY_PATH": str(driver),
        "PYTHONPATH": f"{check.folder}/site",
        "SIMULATED_GPU_CUDA": "13",
    }
    assert check.run("benchmark --only long-contexts", None) == 0
    assert list(check.results("benchmark", "passed")) == ["long-contexts"]
    assert check.report()["stages"]["benchmark"]["libraries"][0] == f"{wheel}/libcublasLt.so.13"


def test_bad_arguments_and_a_missing_card_are_named(check: Check) -> None:
    for arguments, gpu, words in [
        ("kernel", "", "there is no stage kernel"),
        ("--only (", "", "not a regular expression"),
        ("kernels --report missing/report.json", "", "cannot write the report"),
        ("kernels", "--gpus 0", "CUDA_ERROR_NO_DEVICE"),
        ("kernels", "--arch sm_70", "sm_70"),
    ]:
        assert check.run(arguments, gpu) == 2 and words in check.printed


def test_the_simulated_gpu_is_never_listed_as_a_card(healthy: Check) -> None:
    command: list[str | Path] = [REPO / "scripts/gpu-table", healthy.folder / "report.json", "--docs", healthy.folder]
    refusal = subprocess.run(command, capture_output=True, text=True, check=False)
    assert refusal.returncode == 1 and "which is not a card" in refusal.stderr
