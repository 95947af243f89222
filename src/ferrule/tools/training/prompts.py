"""The endless, repeatable list of prompts: a file's first, then those that the model writes."""

import hashlib
import json
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from random import Random

from ferrule.config.settings import Settings
from ferrule.text.template import ChatTemplate
from ferrule.text.tokenizer import Tokenizer
from ferrule.tools.corpus import read_texts
from ferrule.tools.training.seeds import Task, draw_task
from ferrule.utils.errors import StartError

MOST_PROMPTS = 1_000_000
LONGEST_PROMPT_CHARS = 8192
_MARK = "FERRULE_USER_TURN"


@dataclass(frozen=True)
class Prompt:
    """A Task as tokens, inside the chat template."""

    opening: list[int]
    written: int
    closing: list[int]


class Prompts:
    def __init__(self, tokenizer: Tokenizer, settings: Settings, file: Path | None) -> None:
        self._tokenizer = tokenizer
        self.given = _read(file) if file else []
        self.fingerprint = _digest(self.given) if file else None
        Random(0).shuffle(self.given)  # Files are often sorted by kind, and time may end early.
        kwargs = settings.default_chat_template_kwargs
        self._template = ChatTemplate(tokenizer, settings.chat_template, kwargs)
        self._variables = json.loads(kwargs)
        self._plain = not self._template.source
        self._before, self._after = "", "\n\n"
        if not self._plain:
            text = "".join(self._template.render(_chat(_MARK), kwargs=self._variables))
            self._before, mark, self._after = text.partition(_MARK)
            if not mark:
                raise StartError("The chat template drops the user's text; see --chat-template.")

    def get(self, index: int, rng: Random) -> Prompt:
        is_given = index < len(self.given)
        if is_given and not self._plain:
            return self._as_served(self.given[index])
        task = Task(self.given[index]) if is_given else draw_task(rng)
        opening = self._tokenizer.encode(self._before + task.opening, self._plain)
        closing = self._tokenizer.encode(task.closing + self._after, False)
        return Prompt(opening, task.written, closing)

    def _as_served(self, text: str) -> Prompt:
        """The ids that the server gives this chat, where a user's text is no control token."""
        ids = self._template.encode(_chat(text), kwargs=self._variables)
        # A long prompt is cut in its opening, so the assistant's cue must be in the closing.
        cut = max(1, len(ids) - len(self._tokenizer.encode(self._after, False)))
        return Prompt(ids[:cut], 0, ids[cut:])


def _chat(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def _read(file: Path) -> list[str]:
    texts = islice(read_texts(file, prompts=True), MOST_PROMPTS)
    # A repeated prompt could be both trained on and held out.
    distinct = dict.fromkeys(text.strip()[:LONGEST_PROMPT_CHARS] for text in texts)
    if not distinct:
        raise StartError(f"--prompts: {file} holds no prompts.")
    return list(distinct)


def _digest(texts: list[str]) -> str:
    digest = hashlib.sha256()
    for text in texts:
        digest.update(text.encode() + b"\0")
    return digest.hexdigest()[:32]
