"""The schemas of zod's standard types are served."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from schema_check import refusal


@pytest.mark.skipif(not shutil.which("npm"), reason="ZOD'S SCHEMAS WERE NOT TESTED: there is no npm")
def test_every_standard_type_is_served(tiny):
    schemas = json.loads(subprocess.check_output(["node", Path(__file__).with_name("zod_schemas.cjs")]))
    assert len(schemas) > 100
    assert {kind: problem for kind, schema in schemas.items() if (problem := refusal(tiny, schema))} == {}
