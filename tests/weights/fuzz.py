"""Seeded damage for small files. FERRULE_FUZZ_SCALE=100 tries a hundred times as many cases."""

import json
import os
from random import Random

from ferrule.utils.errors import StartError

SCALE = int(os.environ.get("FERRULE_FUZZ_SCALE", "1"))
# As text, since json.dumps cannot write them all.
ODD_VALUES = [
    *("null", "true", "false", "0", "1", "-1", "2", "3", "16", "64", str(2**24), str(2**47)),
    *(str(2**70), "9" * 400, "0.5", "1.0", "1e-320", "1e308", "NaN", "-Infinity"),
    *('""', '"4"', '"\\ud800"', '"\\u0000"', '"re:("', '"re:a{99999999999}"', f'"{"x" * 300}"'),
    *("[]", "[[]]", "[0]", '["a"]', "[null]", f"[0, {2**47}, {2**47}]", str([1] * 70)),
    *("{}", '{"a": 1}', '{"\\ud800": {}}', '{"F32": null}'),
    *("9" * 5000, "[" * 600 + "]" * 600, "[" * 20_000 + "]" * 20_000),
    '{"content":' * 600 + "1" + "}" * 600,
    '[{"content":' * 400 + '"a"' + "}]" * 400,
]
_HOLE = "the odd value goes here"


def damaged_bytes(rng, clean):
    data = bytearray(clean)
    for _ in range(rng.randint(1, 3)):
        at, other = rng.randrange(len(data) + 1), rng.randrange(len(clean))
        new = rng.choice([rng.randbytes(1), b"\0", b"\xff", b"\xff" * 4, clean[other : other + 8]])
        # Most changes keep the length, so that a binary file's offsets still hold.
        new, span = rng.choice([(new, len(new))] * 6 + [(new, 0), (b"", 4), (b"", len(data))])
        data[at : at + span] = new
    return bytes(data)


def damaged_json(rng, clean):
    """One or two members go, or take another's value or an odd one. Now and then, bytes change."""
    root = [json.loads(json.dumps(clean))]
    if rng.random() < 0.1:
        return damaged_bytes(rng, json.dumps(clean).encode())
    for _ in range(rng.randint(1, 2)):
        members = list(_members(root))
        (parent, key), (donor, donor_key) = rng.choice(members), rng.choice(members)
        kind = rng.random()
        if kind < 0.15 and parent is not root:
            del parent[key]
        elif kind < 0.2 and isinstance(parent[key], dict):
            parent[key] = list(parent[key].values())
        else:
            parent[key] = json.loads(json.dumps(donor[donor_key])) if kind < 0.4 else _HOLE
    return json.dumps(root[0]).replace(f'"{_HOLE}"', rng.choice(ODD_VALUES)).encode()


def _members(parent):
    for key in parent if isinstance(parent, dict) else range(len(parent)):
        yield parent, key
        if isinstance(parent[key], dict | list):
            yield from _members(parent[key])


def fuzz(case, count):
    """Each `case(rng)` must return, or raise a StartError of one line. Both must happen."""
    count, refused = count * SCALE, 0
    for seed in range(count):
        try:
            message = _refusal(case, Random(seed))
            refused += bool(message)
            assert len(message.encode()) < 2000  # The worker sends it on as UTF-8.
            assert "\n" not in message
        except Exception as error:
            error.add_note(f"The seed is {seed}.")
            raise
    assert 0 < refused < count


def _refusal(case, rng):
    try:
        case(rng)
    except StartError as error:
        return str(error)
    return ""
