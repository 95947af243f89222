"""The rule for a key of a config that nothing read: it is known to be inert, or it is refused."""

import json
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from ferrule.config.flags import quoted
from ferrule.utils.errors import StartError

Inert = Mapping[str, tuple[object, ...] | None]
"""By a key or a shell pattern: the values at which it changes nothing, or None for all values."""


def any_value(names: str) -> dict[str, tuple[object, ...] | None]:
    return dict.fromkeys(names.split())


def refuse_unapplied(
    unread: Mapping[str, Any],
    inert: Inert,
    path: Sequence[str] = (),
    file: str = "config.json",
    overridable: bool = True,
) -> None:
    """`unread` is what is left of the object at `path`. A null counts as a missing key."""
    given = {key: value for key, value in unread.items() if value is not None}
    refused = [key for key, value in given.items() if not _is_inert(key, value, inert)]
    if not refused:
        return
    first, *others = refused
    nulls: dict[str, Any] = dict.fromkeys(refused)
    for name in reversed(path):
        nulls = {name: nulls}
    # A key may hold any text, and the message must stay one short line.
    name = json.dumps(".".join([*path, first]))[1:-1][:120]
    more = f" ({quoted(', '.join(others))} too)" if others else ""
    flag = f"pass --json-model-override-args '{json.dumps(nulls):.200}'"
    raise StartError(
        f"{file}: {name} is {quoted(unread[first])}, which Ferrule does not apply{more}. "
        f"If the model is right without that, {flag if overridable else 'delete it from the file'}."
    )


def _is_inert(key: str, value: object, inert: Inert) -> bool:
    known = key if key in inert else next((p for p in inert if fnmatchcase(key, p)), None)
    if known is None:
        return False
    neutral = inert[known]
    return neutral is None or value in neutral
