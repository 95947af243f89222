"""Writes the prompt with which a code model fills in the middle, between a prefix and a suffix."""

from bisect import bisect_left
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from ferrule.text.control import ControlTokens, new_marker
from ferrule.text.tokenizer import Tokenizer
from ferrule.utils.errors import StartError
from ferrule.utils.files import read_json


class InfillMarkers(NamedTuple):
    before_prefix: str
    before_suffix: str
    before_middle: str


_NAMED = {  # by SGLang's names
    "qwen_coder": InfillMarkers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    "star_coder": InfillMarkers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    "deepseek_coder": InfillMarkers("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # noqa: RUF001
}
_KNOWN = (
    *_NAMED.values(),
    InfillMarkers("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    InfillMarkers("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
)
_REPOSITORY, _FILE = "<|repo_name|>", "<|file_sep|>"  # Qwen2.5-Coder's, for several files
# A model that has finished the middle may go on to another file, and not to its end token.
_ENDINGS = (
    *(_REPOSITORY, _FILE, "<repo_name>", "<reponame>", "<file_sep>", "<|endoftext|>"),
    *("<|fim_pad|>", "<fim_pad>", "<fim-pad>"),
)
_MOST_CHARACTERS_PER_TOKEN = 8  # twice that of code


class CompletionTemplateFile(Struct):
    """SGLang's format. Its position says if the "middle" token comes before the suffix."""

    fim_begin_token: str
    fim_middle_token: str
    fim_end_token: str
    fim_position: Literal["MIDDLE", "END"]


class InfillPrompt(Struct, frozen=True):
    prefix: str
    suffix: str
    files: list[tuple[str, str]] | None = None  # names and texts, if the route can give others
    suffix_field: str = "suffix"

    @property
    def texts(self) -> list[str]:
        return [self.prefix, self.suffix, *(text for file in self.files or () for text in file)]

    @property
    def characters(self) -> int:
        return sum(map(len, self.texts))

    def nearest(self, characters: int) -> "InfillPrompt":
        """So much of the text around the middle, mostly before it; and then of the last files."""
        suffix = self.suffix[: max(characters // 4, characters - len(self.prefix))]
        prefix = self.prefix[max(len(self.prefix) + len(suffix) - characters, 0) :]
        room, files = characters - len(prefix) - len(suffix), []
        for name, text in reversed(self.files or ()):
            if (room := room - len(name)) < 0:
                break
            files.append((name, text[:room]))
            room -= len(text)
        return InfillPrompt(prefix, suffix, self.files and files[::-1])


class InfillFormat:
    """Any number of threads may share one."""

    def __init__(self, markers: InfillMarkers, tokenizer: Tokenizer) -> None:
        self.markers, self._tokenizer, added = markers, tokenizer, tokenizer.added_tokens
        self.end_tokens = frozenset(added[t] for t in (*markers, *_ENDINGS) if t in added)
        self._names_files = _REPOSITORY in added and _FILE in added

    def encode(self, code: InfillPrompt) -> list[int]:
        """A control token that the code spells is plain text in it."""
        marker, markers = new_marker(), self.markers

        def plain(text: str) -> str:
            return self._control.mark(text, marker, frozenset(), parts=False)

        if self._names_files and code.files is not None:  # with the names that llama.cpp gives
            files = "".join(_FILE + plain(f"{name}\n{text}") for name, text in code.files)
            head = f"{_REPOSITORY}myproject\n{files}{_FILE}filename\n"
        else:
            head = plain("".join(f"{text}\n\n" for _, text in code.files or ()))
        text = f"{head}{markers.before_prefix}{plain(code.prefix)}{markers.before_suffix}"
        text += plain(code.suffix) + markers.before_middle
        return self._start + self._control.encode(self._control.split(text, marker))

    def encode_nearest(self, code: InfillPrompt, tokens: int) -> list[int]:
        """As much of the code as fits."""
        sizes = range(1, _MOST_CHARACTERS_PER_TOKEN * tokens)
        size = bisect_left(sizes, True, key=lambda n: len(self.encode(code.nearest(n))) > tokens)
        return self.encode(code.nearest(size))

    @cached_property
    def _control(self) -> ControlTokens:
        written = " ".join((*self.markers, *_ENDINGS))
        return ControlTokens(self._tokenizer.backend, self._tokenizer.special_ids, written)

    @cached_property
    def _start(self) -> list[int]:
        """The start token, if a text prompt gets one."""
        bos = self._tokenizer.named_tokens.get("bos_token")
        return [i for i in self._tokenizer.encode("")[:1] if self._tokenizer.token_text(i) == bos]


def infill_format(flag: str | None, tokenizer: Tokenizer | None) -> InfillFormat | None:
    """By --completion-template, or else by the markers that the tokenizer has."""
    markers = (_NAMED.get(flag) or _read_markers(flag)) if flag else None
    if not tokenizer:
        return None
    present = [known for known in _KNOWN if tokenizer.added_tokens.keys() >= set(known)]
    if flag in _NAMED and markers not in present:
        raise StartError(
            f"--completion-template {flag} needs the tokens {', '.join(_NAMED[flag])}, which the "
            "model's tokenizer lacks. Remove the flag, or give a JSON file with its markers."
        )
    markers = markers or next(iter(present), None)
    return InfillFormat(markers, tokenizer) if markers else None


def _read_markers(flag: str) -> InfillMarkers:
    if not Path(flag).is_file():
        raise StartError(
            f"--completion-template {flag} is neither a JSON file nor one of {', '.join(_NAMED)}."
        )
    try:
        file = msgspec.convert(read_json(Path(flag)), CompletionTemplateFile)
    except msgspec.ValidationError as error:
        raise StartError(f"--completion-template {flag}: {error}.") from None
    if file.fim_position == "MIDDLE":
        return InfillMarkers(file.fim_begin_token, file.fim_middle_token, file.fim_end_token)
    return InfillMarkers(file.fim_begin_token, file.fim_end_token, file.fim_middle_token)
