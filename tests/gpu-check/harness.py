"""Runs the bundle that scripts/test-gpu-check has made, on the simulated GPU."""

import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from gpu_check.report import NOT_CHOSEN, Report, Result

REPO = Path(__file__).parents[2]
SIMULATOR = REPO / "scripts/with-simulated-gpu"
# `cargo test` has run these on the simulated GPU already.
SLOW = "::(attention|experts|gemm|recur)::|::each_|windows_|fp8_weights|on_1_and_2_gpus|on_several|on_up_to"


@dataclass
class Check:
    """Its runs all merge into one report."""

    folder: Path
    environment: dict[str, str] = field(default_factory=dict)
    printed: str = ""

    @contextmanager
    def start(self, arguments: str, gpu: str | None) -> "Iterator[subprocess.Popen[str]]":
        """With no flags for the simulator, the environment must name the driver."""
        # It keeps exported memory in its state folder.
        simulator = [] if gpu is None else [str(SIMULATOR), "--state", str(self.folder / "gpu"), *gpu.split()]
        check = [f"{os.environ['PLIMSOLL_TEST_BUNDLE']}/gpu-check", "--report", "report.json", *arguments.split()]
        environment = os.environ | {"PYTHONPATH": ""} | self.environment
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(simulator + check, cwd=self.folder, env=environment, text=True, **output) as process:  # type: ignore[call-overload]
            try:
                yield process
            except BaseException:
                process.terminate()
                raise
            finally:
                self.printed = process.stdout.read()
                print(self.printed)

    def run(self, arguments: str, gpu: str | None = "") -> int:
        with self.start(arguments, gpu) as process:
            pass
        return process.returncode

    def report(self) -> Report:
        return json.loads((self.folder / "report.json").read_text())

    def verdicts(self) -> dict[str, str]:
        return {name: stage["verdict"] for name, stage in self.report()["stages"].items()}

    def results(self, stage: str, verdict: str) -> dict[str, Result]:
        tests = self.report()["stages"][stage]["tests"]
        return {name: it for name, it in tests.items() if it["verdict"] == verdict and it.get("reason") != NOT_CHOSEN}

    def install(self, name: str, text: str) -> None:
        """Puts a stand-in for a program or a Python package where the check finds it first."""
        file = self.folder / "stand-ins" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(0o755)
        self.environment |= {
            "PATH": f"{self.folder}/stand-ins:{os.environ['PATH']}",
            "PYTHONPATH": f"{self.folder}/stand-ins",
        }


@pytest.fixture
def check(tmp_path: Path) -> Check:
    return Check(tmp_path)


@pytest.fixture(scope="session")
def healthy(tmp_path_factory: pytest.TempPathFactory) -> Check:
    """Every stage, in two runs, on two cards."""
    check = Check(tmp_path_factory.mktemp("healthy"))
    stages = "kernels models real-size sharing benchmark families roofline"
    assert check.run(f"{stages} --only ^(?!.*({SLOW}))", "--gpus 2") == 0
    assert check.run("peer memcheck racecheck", "--gpus 2") == 0
    return check


@pytest.fixture(scope="session")
def gpu_tests(healthy: Check) -> str:
    """A pattern for the two quickest tests of the pointwise kernels, which all launch one and check its result."""
    passed = healthy.results("kernels", "passed")
    first, second, *_ = sorted(
        (name for name in passed if "::pointwise::" in name), key=lambda it: passed[it]["seconds"]
    )
    return f"{first}|{second}"
