"""Carries a request's fields past sglang-router, which drops those that it does not know.

`ferrule route` puts them into a field that the router forwards, and the server takes them out.
"""

import json
from typing import Any

# Each route's prompt stays where it is: the router chooses a server by it, and it may be long.
_PROMPTS = {"/generate": ("text", "input_ids"), "/v1/chat/completions": ("messages",)}
_MESSAGE_FIELDS = {"role", "content", "reasoning_content", "tool_calls", "tool_call_id"}
_FIELD, _KEY = "session_params", "ferrule_fields"
_ROUTED_CHARACTERS = 64 << 10  # of a response's conversation, by which the router chooses

ROUTER_FIELDS = ("bootstrap_host", "bootstrap_port", "bootstrap_room", "data_parallel_rank")
"""The router's value for these wins over a client's."""


def carry_fields(path: str, data: bytes) -> bytes:
    """A body that cannot be read is left for the router or the server to refuse."""
    if path == "/v1/responses":
        return _carry_response(data)
    if path not in _PROMPTS:
        return data
    try:
        body = json.loads(data.decode("utf-8-sig"))
        fields = {name: value for name, value in body.items() if name not in _PROMPTS[path]}
        messages = body.get("messages", ()) if "messages" in _PROMPTS[path] else ()
        if any(message.keys() - _MESSAGE_FIELDS for message in messages):
            fields["messages"] = messages
        body.pop("image_data", None)  # Sent twice, pictures would have only half of a body.
        body.pop("return_hidden_states", None)  # The router takes only a bool, and not "last".
        body[_FIELD] = {_KEY: json.dumps(fields, ensure_ascii=False)}
        # Half of a surrogate pair goes as JSON's escape for it, which the router refuses.
        return json.dumps(body, ensure_ascii=False).encode(errors="backslashreplace")
    except (AttributeError, TypeError, ValueError, RecursionError):
        return data


def _carry_response(data: bytes) -> bytes:
    """The router refuses some items and tools, so the whole body goes in its `metadata`."""
    try:
        body = json.loads(text := data.decode("utf-8-sig"))
        prompt = json.dumps([body.get("instructions"), body.get("input")])[:_ROUTED_CHARACTERS]
        seen = {name: body[name] for name in ("model", "stream") if body.get(name)}
        seen |= {"input": prompt, "metadata": {_KEY: text}}
        return json.dumps(seen, ensure_ascii=False).encode(errors="backslashreplace")
    except (AttributeError, ValueError, RecursionError):
        return data


def take_carried(body: dict[str, Any]) -> str | None:
    """Removes the carried fields from a body, and gives them as JSON."""
    holder = body.get(_FIELD)
    if isinstance(holder, dict) and isinstance(holder.get(_KEY), str):
        return str(body.pop(_FIELD)[_KEY])
    holder = body.get("metadata")
    if isinstance(holder, dict) and isinstance(holder.get(_KEY), str):
        for name in body.keys() - ROUTER_FIELDS:  # stand-ins, and the router's own defaults
            del body[name]
        return str(holder[_KEY])
    return None
