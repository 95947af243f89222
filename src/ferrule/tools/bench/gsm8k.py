"""GSM8K with a few shots: the prompts, and the marking of the answers."""

import re
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from ferrule.core.errors import StartError
from ferrule.tools.bench.files import read_exchanges
from ferrule.tools.bench.load import Run
from ferrule.tools.bench.protocols import Request

STOP = ("Question", "Assistant:", "<|separator|>")
_NUMBER = re.compile(r"(?:(?<![\w)])-)?[0-9]+(?:\.[0-9]+)?")  # the dash of "9-2" is no sign


def last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text.replace(",", ""))
    return Decimal(numbers[-1]) if numbers else None


def read_questions(
    path: Path, shots: int, count: int, output_tokens: int
) -> tuple[list[Request], list[Decimal]]:
    """As in SGLang, shots and questions both start at the file's first line."""
    problems, labels = [], []
    for place, problem in islice(read_exchanges(path), max(shots, count)):
        if (label := last_number(problem.answer)) is None:
            raise StartError(f'{place}: GSM8K needs an "answer" that ends with a number.')
        problems.append(problem)
        labels.append(label)
    if len(problems) < shots:
        raise StartError(f"--num-shots {shots} is more than the {len(problems)} in {path}.")
    examples = "".join(f"Question: {q}\nAnswer: {a}\n\n" for q, a in problems[:shots])
    prompts = (f"{examples}Question: {question}\nAnswer:" for question, _ in problems[:count])
    return [Request(prompt, 0, output_tokens, STOP) for prompt in prompts], labels[:count]


def mark(run: Run, labels: list[Decimal]) -> dict[str, Any]:
    """A failed request counts as a wrong and invalid answer."""
    answers = [None if outcome.error else last_number(outcome.text) for outcome in run.outcomes]
    tokens = sum(outcome.output_tokens or 0 for outcome in run.successes)
    return {
        "accuracy": sum(a == label for a, label in zip(answers, labels, strict=True)) / len(labels),
        "invalid": answers.count(None) / len(labels),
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
        "Invalid: {invalid:.3f}\nLatency: {latency:.3f} s\n"
        "Output throughput: {output_throughput:.3f} token/s"
    ).format_map(result)
