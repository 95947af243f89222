"""Picks the command to run, and turns a refusal into one sentence and an exit status."""

import importlib
import os
import signal
import sys
from collections.abc import Sequence

from ferrule import __version__
from ferrule.utils.errors import FerruleError, StartError

# Each is a module of this package with a `run(arguments)`, imported only when it is chosen.
COMMANDS = {
    "serve": "Serve one model, or several, over HTTP.",
    "run-batch": "Answer a file of requests in OpenAI's batch format, and resume after a kill.",
    "route": "Start sglang-router in front of several servers.",
    "chat": "Talk to a running server in the terminal.",
    "bench": "Measure any OpenAI-compatible server under load, or its accuracy on GSM8K.",
    "check-env": "Show the versions, CPU, kernels, memory and GPUs, for a bug report.",
    "plan": "Show the memory and limits that a model would have, from its config alone.",
    "pool": "Show how servers share a memory pool, and change its limits.",
    "profile": "Show where a step's time goes on the CPU, op by op.",
    "token-map": "List a corpus's most frequent tokens, to make a draft faster (FR-Spec).",
    "train-draft": "Train an EAGLE draft for a model.",
}


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        _dispatch(*(sys.argv[1:] if arguments is None else arguments))
        sys.stdout.flush()
    except FerruleError as error:
        print(f"ferrule: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # `ferrule serve --help | head`; Python flushes once more at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0


def _dispatch(command: str = "--help", *arguments: str) -> None:
    if command in COMMANDS:
        importlib.import_module(f"ferrule.cli.{command.replace('-', '_')}").run(arguments)
    elif command in ("-h", "--help", "help"):
        print("usage: ferrule COMMAND [flags]\n\nFerrule, an LLM inference server.\n\ncommands:")
        for name, summary in COMMANDS.items():
            print(f"  {name:<13}{summary}")
        print("\n`ferrule COMMAND --help` lists its flags; `ferrule --version` gives the version.")
    elif command == "--version":
        print("ferrule", __version__)
    else:
        from ferrule.config.flags import closest, quoted

        typed = command.partition("=")[0]
        close = closest(typed, [*COMMANDS, "--help", "--version"])
        advice = f"did you mean {close}?" if close else "try `ferrule serve MODEL`, or --help."
        raise StartError(f"There is no command {quoted(typed)}; {advice}")
