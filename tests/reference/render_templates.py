"""Renders chat templates with transformers, for engine/text/tests/published.rs.

It reads {"templates": [source], "chats": [variables]}, and prints for each template a list with each chat's prompt, or
null where rendering fails.
"""

import json
import sys

from transformers.utils.chat_template_utils import render_jinja_template


def render(source: str, chat: dict) -> str | None:
    variables = {name: value for name, value in chat.items() if name != "messages"}
    try:
        prompts, _ = render_jinja_template([chat["messages"]], chat_template=source, **variables)
    except Exception:  # noqa: BLE001 - a template can raise anything
        return None
    return prompts[0]


given = json.load(sys.stdin)
json.dump([[render(source, chat) for chat in given["chats"]] for source in given["templates"]], sys.stdout)
