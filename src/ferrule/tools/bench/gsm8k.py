"""GSM8K with a few shots: the prompts, and the marking of the answers."""

import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from ferrule.tools.bench.load import BenchRun
from ferrule.tools.bench.protocols import BenchRequest
from ferrule.tools.corpus import PromptAndAnswer, read_exchanges
from ferrule.utils.errors import StartError

STOP = ("Question", "Assistant:", "<|separator|>")
_NUMBER = re.compile(r"(?:(?<![\w)])-)?[0-9]+(?:\.[0-9]+)?")  # the dash of "9-2" is no sign


def last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text.replace(",", ""))
    return Decimal(numbers[-1]) if numbers else None


def read_questions(
    path: Path, shots: int, count: int, output_tokens: int
) -> tuple[list[BenchRequest], list[Decimal]]:
    """The first problems are the shots. No question is a shot, even if the file repeats it."""
    problems = _problems(path)
    solved = [problem for problem, _ in islice(problems, shots)]
    shown = {tuple(problem.prompt.split()) for problem in solved}
    unseen = (pair for pair in problems if tuple(pair[0].prompt.split()) not in shown)
    asked = list(islice(unseen, count))
    if not asked:
        raise StartError(f"{path} has no question left after {shots} shots; lower --num-shots.")
    examples = "".join(f"Question: {q}\nAnswer: {a}\n\n" for q, a in solved)
    prompts = (f"{examples}Question: {problem.prompt}\nAnswer:" for problem, _ in asked)
    requests = [BenchRequest(prompt, 0, output_tokens, STOP) for prompt in prompts]
    return requests, [label for _, label in asked]


def _problems(path: Path) -> Iterator[tuple[PromptAndAnswer, Decimal]]:
    for place, problem in read_exchanges(path):
        if (label := last_number(problem.answer)) is None:
            raise StartError(f'{place}: GSM8K needs an "answer" that ends with a number.')
        yield problem, label


def mark(run: BenchRun, labels: list[Decimal]) -> dict[str, Any]:
    """A failed request counts as a wrong and invalid answer."""
    answers = [None if outcome.error else last_number(outcome.text) for outcome in run.outcomes]
    tokens = sum(outcome.output_tokens or 0 for outcome in run.successes)
    return {
        "accuracy": sum(a == label for a, label in zip(answers, labels, strict=True)) / len(labels),
        "invalid": answers.count(None) / len(labels),
        "truncated": sum(outcome.truncated for outcome in run.successes),
        "latency": run.duration_s,
        "output_throughput": tokens / run.duration_s,
        "num_questions": len(labels),
        "completed": len(run.successes),
        "failed": len(labels) - len(run.successes),
        "first_error": run.first_error,
    }


def table(result: dict[str, Any]) -> str:
    return (
        "Questions: {num_questions}\nFailed requests: {failed}\nAccuracy: {accuracy:.3f}\n"
        "Invalid: {invalid:.3f}\nCut at the token limit: {truncated}\nLatency: {latency:.3f} s\n"
        "Output throughput: {output_throughput:.3f} token/s"
    ).format_map(result)
