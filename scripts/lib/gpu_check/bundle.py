"""The files that scripts/gpu-bundle made, unpacked and ready to run."""

import os
import re
import shlex
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

from .machine import find_libraries, given_library_path
from .process import run
from .report import Refusal, Report

SECONDS_TO_LIST = 60


@dataclass
class Bundle:
    folder: Path
    # Where its archive is unpacked. It goes when the check ends.
    scratch: Path
    report: Report

    def __post_init__(self) -> None:
        with tarfile.open(next(self.folder.glob("contents.tar*"))) as archive:
            # Later Pythons warn if no filter is named, and earlier ones have none.
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(self.scratch)
        self.libraries = find_libraries(self.report["driver"])
        self.is_simulated = self.report["card"]["isSimulated"]
        # With its arithmetic skipped, the simulator can take the benchmark at full size.
        self.is_small = self.is_simulated and not os.environ.get("SIMULATED_GPU_SKIP_ARITHMETIC")

        # PyTorch breaks on a cuBLASLt that is not its own, so it and the peers keep the library path as it was.
        # In CI the tests would take a skip for a failure; here it is a result.
        self.plain_environment = {name: value for name, value in os.environ.items() if name != "CI"}
        self.plain_environment |= {"HF_HUB_OFFLINE": "1"}
        self.plain_environment.pop("PLIMSOLL_API_KEY", None)
        self.python = self.scratch / "python"
        python, path = os.environ.get("PLIMSOLL_TEST_PYTHON", sys.executable), os.environ.get("LD_LIBRARY_PATH", "")
        self.python.write_text(f'#!/bin/sh\nLD_LIBRARY_PATH={shlex.quote(path)} exec {shlex.quote(python)} "$@"\n')
        self.python.chmod(0o755)

        folders = dict.fromkeys([*given_library_path(), *(file.parent for file in self.libraries)])
        (self.scratch / "tmp").mkdir()
        self.environment = self.plain_environment | {
            "LD_LIBRARY_PATH": ":".join(map(str, folders)),
            "CUDA_MODULE_LOADING": "LAZY",
            # A test that is killed would leave gigabytes of checkpoint behind.
            "TMPDIR": str(self.scratch / "tmp"),
            "PLIMSOLL_KERNEL_CACHE": str(self.scratch / "kernels"),
            "PLIMSOLL_PROGRAM": str(self.scratch / "plimsoll"),
            "PLIMSOLL_TEST_GPU": "real",
            "PLIMSOLL_TEST_PYTHON": str(self.python),
            "PLIMSOLL_TEST_ROOT": str(self.scratch),
        }
        self.environment.pop("PLIMSOLL_TEST_SMALL", None)
        if self.is_small:
            self.environment["PLIMSOLL_TEST_SMALL"] = "1"
        if self.is_simulated:
            self.environment.setdefault("PLIMSOLL_CUDA_KERNELS", "untuned")

    def assert_usable(self) -> None:
        """With no usable card, one line says more than every test failing."""
        model = self.scratch / "tests/reference/tiny/wide-heads-f16"
        outcome = run([self.scratch / "plimsoll", "plan", "--device", "cuda", model], self.environment, SECONDS_TO_LIST)
        if outcome.code != 0:
            raise Refusal("plimsoll cannot plan for this card:\n" + "\n".join(outcome.lines))

    def tests_of(self, program: str, *filters: str) -> list[str]:
        """The names that a test program lists, without those that it would ignore."""

        def listed(*flags: str) -> list[str]:
            outcome = run([self.scratch / program, "--list", *flags], self.environment, SECONDS_TO_LIST)
            names = [match[1] for line in outcome.lines if (match := re.fullmatch(r"(.+): test", line))]
            if outcome.code != 0:
                raise Refusal(f"{program} cannot list its tests:\n" + "\n".join(outcome.lines))
            return names

        ignored = [] if "--ignored" in filters or not filters else listed(*filters, "--ignored")
        names = [name for name in listed(*filters) if name not in ignored]
        if not names:
            raise Refusal(f"{program} has no tests for: {' '.join(filters)}")
        return names

    def torch_obstacle(self, *modules: str) -> str | None:
        """Why the Python has no torch to run on this card, if so."""
        script = f"import importlib.util as u; assert all(map(u.find_spec, {['torch', *modules]})), 'not installed'"
        if not self.is_simulated:
            # A torch for CUDA that cannot use the card is left to fail the test.
            script += "; import torch; assert torch.version.cuda, 'this torch is not for CUDA'"
        elif not self.is_small:
            return "the simulated GPU is skipping its arithmetic"
        outcome = run([self.python, "-c", script], self.plain_environment, 2 * SECONDS_TO_LIST)
        needs = " and ".join(["torch", *modules])
        return None if outcome.code == 0 else f"it needs {needs} for this card: {''.join(outcome.lines[-1:])}"
