"""Pictures in a conversation, whose messages are text while they are fitted to the template.

Each picture is a secret marker and its number in that text. The markers become the template's
image parts at the last moment, so no rearranging of turns can part a picture from its place.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from ferrule.text.control import Pieces
from ferrule.text.turns import Message, new_message
from ferrule.utils.errors import BadRequest

Messages = Sequence[Mapping[str, Any]]


class ImageText(NamedTuple):
    """What stands for one picture in a prompt."""

    pieces: Pieces  # with the image token once for each tile
    extra_tokens: int  # that the tiles add when those are repeated


class ChatImages(NamedTuple):
    marker: str
    placeholder: str  # the control token that the template writes for a picture
    texts: list[ImageText]  # by the pictures' numbers

    def fill(self, pieces: Pieces, chat: Messages) -> tuple[Pieces, list[int]]:
        """The rendered `chat` with its pictures' texts, and their numbers in order."""
        numbers = [int(n) for m in chat for n in re.findall(_mark(self.marker), m["content"])]
        if (written := pieces[1::2].count(self.placeholder)) != len(numbers):
            raise BadRequest(
                f"The model's chat template writes {self.placeholder} {written} times for "
                f"{len(numbers)} pictures. Send them in a user's message, or start the server "
                "with --chat-template.",
                "messages",
            )
        filled, texts = pieces[:1], (self.texts[number] for number in numbers)
        for token, following in zip(pieces[1::2], pieces[2::2], strict=True):
            first, *rest = next(texts).pieces if token == self.placeholder else ["", token, ""]
            filled[-1] += first  # Neighbouring text is tokenized as one, as transformers does it.
            filled += rest
            filled[-1] += following
        return filled, numbers

    def after_results(self, chat: list[Message]) -> list[Message]:
        """The pictures in one turn's results become a turn of the user's that follows them."""
        mark, fitted = re.compile(_mark(self.marker)), []
        for is_result, group in groupby(chat, lambda message: message["role"] == "tool"):
            run = list(group)
            marks = [found[0] for message in run for found in mark.finditer(message["content"])]
            if is_result and marks:
                run = [message | {"content": mark.sub("", message["content"])} for message in run]
                run.append(new_message("user", "".join(marks)))
            fitted += run
        return fitted


def image_mark(marker: str, number: int) -> str:
    return f"{marker}{number}x"


def in_parts(messages: Messages, marker: str, always: bool) -> Messages:
    """A content that has pictures becomes a list of parts, and with `always` so does any other."""

    def parts(text: str) -> str | list[dict[str, str]]:
        runs = re.split(_mark(marker), text) if marker else [text]
        if len(runs) == 1:
            return [{"type": "text", "text": text}] if always else text
        return [
            {"type": "image"} if place % 2 else {"type": "text", "text": run}
            for place, run in enumerate(runs)
            if run
        ]

    return [
        {**m, "content": parts(m["content"])} if isinstance(m.get("content"), str) else m
        for m in messages
    ]


def _mark(marker: str) -> str:
    return f"{marker}([0-9]+)x"
