import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
def test_guidellm_measures_every_request(smollm2, smollm2_folder, tmp_path, route):
    report = tmp_path / "report.json"
    options = {
        "--backend": f"kind=openai_http,target={smollm2},request_format={route}",
        "--profile": "kind=concurrent,streams=2",
        "--constraint": "kind=max_requests,count=8",
        "--tokenizer": f"kind=huggingface_auto,model={smollm2_folder}",
        "--data": "kind=synthetic_text,prompt_tokens=32,output_tokens=16",
        "--output": f"kind=json,path={report}",
    }
    words = [word for option in options.items() for word in option]
    subprocess.run(
        [Path(sys.executable).with_name("guidellm"), "run", "--disable-console", *words], check=True, cwd=tmp_path
    )

    metrics = json.loads(report.read_text())["benchmarks"][0]["metrics"]
    assert (metrics["request_totals"]["successful"], metrics["request_totals"]["errored"]) == (8, 0)
    assert metrics["output_token_count"]["successful"]["mean"] == 16
    assert metrics["time_to_first_token_ms"]["successful"]["mean"] > 0
