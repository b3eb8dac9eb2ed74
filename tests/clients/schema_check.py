"""Whether a server takes a schema."""

import requests


def refusal(url: str, schema: dict) -> str | None:
    """Asks for a whole answer, since a schema can also fail once the output has reached a part of it."""
    request = {"prompt": "a", "max_tokens": 60, "seed": 1, "structured_outputs": {"json": schema}}
    response = requests.post(f"{url}/v1/completions", json=request, headers={"x-api-key": "secret"}, timeout=60)
    return None if response.ok or response.json()["error"]["type"] == "schema_mismatch" else response.text
