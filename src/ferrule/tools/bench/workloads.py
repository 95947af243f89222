"""Makes the prompts: random ones, groups that share a prefix, or those of a file."""

import random
import re
from dataclasses import replace
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path

from ferrule.text.template import ChatTemplate
from ferrule.text.tokenizer import Tokenizer
from ferrule.tools.bench.protocols import BenchRequest
from ferrule.tools.corpus import PromptAndAnswer
from ferrule.utils.errors import StartError

UNANSWERED_OUTPUT_TOKENS = 256
_WORD = re.compile(r" [A-Za-z]+")


class Workloads:
    def __init__(self, folder: Path, seed: int) -> None:
        self._tokenizer = Tokenizer(folder)
        self._rng = random.Random(seed)

    def count(self, text: str) -> int:
        return len(self._encode(text))

    def lengths(self, count: int, longest: int, ratio: float) -> list[int]:
        return [self._rng.randint(max(1, int(longest * ratio)), longest) for _ in range(count)]

    def random_ids(self, inputs: list[int], outputs: list[int]) -> list[BenchRequest]:
        return [
            BenchRequest(self._rng.choices(self._ordinary_ids, k=length), length, output)
            for length, output in zip(inputs, outputs, strict=True)
        ]

    def random_text(
        self, inputs: list[int], outputs: list[int], source: list[PromptAndAnswer]
    ) -> list[BenchRequest]:
        """Random words; or the prompts of `source`, each repeated or cut to its length."""
        requests = []
        for length, output in zip(inputs, outputs, strict=True):
            if source:
                ids = self._encode(self._rng.choice(source).prompt)
                text = self._tokenizer.backend.decode(list(islice(cycle(ids), length)))
            else:
                text = self._random_words(length)
            requests.append(BenchRequest(text, length, output))
        return requests

    def shared_prefix(
        self, groups: int, each: int, prefix_tokens: int, question_tokens: int, output_tokens: int
    ) -> list[BenchRequest]:
        prefixes = [self._random_words(prefix_tokens) for _ in range(groups)]
        texts = [prefix + self._random_words(question_tokens) for prefix in prefixes * each]
        self._rng.shuffle(texts)
        prompt_tokens = prefix_tokens + question_tokens
        return [BenchRequest(text, prompt_tokens, output_tokens) for text in texts]

    def from_file(
        self,
        source: list[PromptAndAnswer],
        count: int,
        output_tokens: int | None,
        context: int | None,
    ) -> list[BenchRequest]:
        """A sample with no repeats. An output is as long as the file's own answer."""
        requests = []
        for prompt, answer in self._rng.sample(source, len(source)):
            output = output_tokens or self.count(answer) or UNANSWERED_OUTPUT_TOKENS
            length = self.count(prompt)
            if not context or length + output <= context:
                requests.append(BenchRequest(prompt, length, output))
            if len(requests) == count:
                break
        if not requests:
            raise StartError(f"No prompt and its answer fit in --sharegpt-context-len {context}.")
        return requests

    def as_chats(self, requests: list[BenchRequest]) -> list[BenchRequest]:
        template, chats = ChatTemplate(self._tokenizer), []
        start = self._tokenizer.named_tokens.get("bos_token") or ""
        adds_start = bool(self._tokenizer.encode(""))
        for request in requests:
            messages = [{"role": "user", "content": request.prompt}]
            text, ids = "".join(template.render(messages)), template.encode(messages)
            prompt = text.removeprefix(start) if adds_start else text  # The server adds it again.
            # As text, a control token that the user's words spell would become a real one.
            safe = prompt if self._encode(text) == ids else ids
            chats.append(replace(request, prompt=safe, prompt_tokens=len(ids)))
        return chats

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _random_words(self, count: int) -> str:
        return "".join(self._rng.choices(self._words, k=count))

    @cached_property
    def _ordinary_ids(self) -> list[int]:
        ids = self._tokenizer.backend.get_vocab(with_added_tokens=False).values()
        return sorted({*ids} - self._tokenizer.special_ids)

    @cached_property
    def _words(self) -> list[str]:
        """Each is one token in any company, so that a text's length survives the server's count."""
        spelt = (self._tokenizer.spell(i).decode(errors="replace") for i in self._ordinary_ids)
        words = (word for word in spelt if _WORD.fullmatch(word))
        stable = (word for word in words if self.count(word * 2) == self.count(word) + 1)
        if found := list(islice(stable, 4096)):
            return found
        raise StartError("The tokenizer has no whole words; use --dataset-name random-ids.")
