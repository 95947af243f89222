"""What the names of GGUF files tell: a model's splits, and which model a tag such as Q8_0 means."""

import re
from collections.abc import Collection

from ferrule.config.flags import quoted
from ferrule.utils.errors import StartError

_SPLIT = re.compile(r"-\d{5}-of-(?!00000)(\d{5})(?=\.gguf\Z)", re.ASCII | re.IGNORECASE)
_TAG = re.compile(
    r"(?<![a-z0-9])(?:ud-)?(?:[it]?q\d\w*|bf16|fp?16|fp?32|mxfp4\w*)(?![a-z0-9])",
    re.ASCII | re.IGNORECASE,
)
MOST_LISTED = 40


def splits_of(name: str) -> list[str]:
    """All the files of the model that this one belongs to, in order."""
    if not (found := _SPLIT.search(name)):
        return [name]
    numbers = range(1, int(found[1]) + 1)
    return [_SPLIT.sub(f"-{number:05}-of-{found[1]}", name) for number in numbers]


def gguf_models(listing: Collection[str]) -> list[str]:
    """The first file of each model. One that is there both whole and split counts as the whole."""
    firsts: dict[str, str] = {}
    for name in sorted(listing, key=len):
        hidden = any(part[:1] in ("", ".") for part in name.split("/"))
        if name.lower().endswith(".gguf") and not hidden and not _is_other_file(name):
            firsts.setdefault(_SPLIT.sub("", name), _SPLIT.sub(r"-00001-of-\1", name))
    return sorted(firsts.values())


def choose_gguf(listing: Collection[str], tag: str | None, where: str) -> list[str]:
    """The files of the one model that the tag means. It may also be a file's name."""
    models = gguf_models(listing)
    if not models:
        raise StartError(f"{where} holds no GGUF model; leave out {quoted(f':{tag}')}.")
    found = _matching(models, tag) if tag else models
    if len(found) == 1:
        return splits_of(found[0])
    fault = "several GGUF models" if found else "no GGUF model"
    choices = [_shortest_tag(name, models) for name in (found or models)[:MOST_LISTED]]
    listed = repr(", ".join(choices))[1:-1][:1200]
    raise StartError(
        f"{where} holds {fault}{f' for {quoted(tag)}' if tag else ''}. "
        f"Name one as {where}:TAG, where TAG is one of {listed}."
    )


def _is_other_file(name: str) -> bool:
    """A vision tower; or a quantizer's statistics, which a model's name may also mention."""
    return "mmproj" in name.lower() or ("imatrix" in name.lower() and not _TAG.search(name))


def _matching(models: list[str], tag: str) -> list[str]:
    """By the strictest rule that finds any, so that Q4_K_M is not UD-Q4_K_M if both are there."""
    tag, whole = tag.lower(), _SPLIT.sub("", tag.lower())
    word = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?!\w)")
    return (
        [name for name in models if _SPLIT.sub("", name.lower()) == whole]
        or [name for name in models if _tag_of(name).lower() == tag]
        or [name for name in models if word.search(name.lower())]
    )


def _tag_of(name: str) -> str:
    return str([name, *_TAG.findall(name)][-1])


def _shortest_tag(name: str, models: list[str]) -> str:
    return _tag_of(name) if _matching(models, _tag_of(name)) == [name] else name
