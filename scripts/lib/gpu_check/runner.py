"""Runs one stage into the report."""

import os
import re
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

from . import report
from .bundle import Bundle
from .process import Process
from .report import NOT_CHOSEN, Refusal, Result, failed, skipped
from .stages import STAGES, Tests

MOST_AT_ONCE = 4


@dataclass
class Options:
    file: Path
    only: re.Pattern[str]
    seconds_each: float | None


def show(name: str, result: Result) -> None:
    verdict = result["verdict"]
    line = f"{verdict if verdict == 'passed' else verdict.upper():<8}{result['seconds']:>6.1f} s  {name}"
    lines = [line + (f": {result['reason']}" if "reason" in result else "")]
    # Those tests print the errors that they measured.
    if verdict == "failed" or (verdict == "passed" and name.startswith("real_size::")):
        lines += [f"    {line}" for line in result.get("output", [])]
    print("\n".join(lines))


def run_stage(name: str, bundle: Bundle, options: Options) -> None:
    print(f"\n==> {name}")
    stage, deadline = STAGES[name], time.monotonic() + STAGES[name].seconds
    earlier, lock = bundle.report["stages"].get(name), threading.Lock()
    # It is saved as failed before anything runs, so that no way of ending the check leaves a pass behind.
    record = bundle.report["stages"][name] = report.Stage(
        verdict="failed",
        started=datetime.now(timezone.utc).isoformat(timespec="milliseconds"),
        libraries=list(map(str, bundle.libraries)),
        tests={"all": failed("the check was stopped before it ran")},
        failedBefore=report.failures(earlier),
    )
    report.write(options.file, bundle.report)
    try:
        tests = stage.tests(bundle)
    except Refusal as refusal:
        unlisted = failed(str(refusal))
        tests = Tests(all=lambda _: unlisted)

    chosen = [test for test in tests if test == "all" or options.only.search(test)]
    kept = earlier["tests"] if earlier else {}
    record["tests"] = {test: kept.get(test, skipped(NOT_CHOSEN)) for test in tests}
    record["tests"] |= {test: failed("the check was stopped before it ended") for test in chosen}

    def save() -> None:
        record["verdict"] = report.verdict_of(record["tests"].values())
        report.write(options.file, bundle.report)

    def run_test(test: str) -> None:
        start = time.monotonic()
        result: Result | None
        if start > deadline - 1:
            result = (skipped if stage.is_best_effort else failed)("the stage ran out of time before it")
        else:
            try:
                result = tests[test](min(options.seconds_each or stage.seconds_each, deadline - start))
            except Exception as error:  # noqa: BLE001
                result = failed(f"the check itself failed: {error!r}") | Result(
                    output=traceback.format_exc().splitlines()
                )
        with lock:
            if result is None:
                del record["tests"][test]
            else:
                record["tests"][test] = result | Result(seconds=round(time.monotonic() - start, 1))
                show(test, record["tests"][test])
            save()

    save()
    # The simulated GPU gives each process cards of its own, but a peer must follow what it is set beside.
    is_parallel = stage.is_parallel or (bundle.is_small and name not in ("benchmark", "peer"))
    with ThreadPoolExecutor(min(MOST_AT_ONCE, os.cpu_count() or 1) if is_parallel else 1) as pool:
        try:
            list(pool.map(run_test, chosen))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            Process.kill_all()
    if not record["tests"]:
        record["tests"]["all"] = skipped("no test used a GPU that compute-sanitizer could see")
        save()
