"""`ferrule chat`: a conversation with a running server, in the terminal."""

import asyncio
import io
import sys
from collections.abc import Sequence
from contextlib import aclosing, suppress

from ferrule.cli.command import CommandParser
from ferrule.tools.bench.client import (
    KEY_HELP,
    BenchFailed,
    Client,
    key_from_environment,
    printable,
)
from ferrule.tools.bench.protocols import CHAT, generate


def run(arguments: Sequence[str]) -> None:
    about = "Talk to a running server. Ctrl-C stops an answer; Ctrl-D leaves."
    parser = CommandParser("chat", about)
    parser.add_argument("--url", default="http://127.0.0.1:30000", help="Default: %(default)s.")
    parser.add_argument("--api-key", metavar="KEY", help=KEY_HELP)
    parser.add_argument("--model", help="Default: the first that the server lists.")
    parser.add_argument("--system", metavar="TEXT", help="A system prompt.")
    own = parser.parse_flags(arguments)
    client = Client(own.url, own.api_key or key_from_environment(own.url))
    model = own.model or asyncio.run(client.first_model())
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    if terminal := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (gives input() its editing keys)
        print(f"Talking to {printable(model)}. Ctrl-C stops an answer, and Ctrl-D leaves.")

    history = [{"role": "system", "content": own.system}] if own.system else []
    while (line := _read(terminal)) is not None:
        if not line.strip():
            continue
        asked = [*history, {"role": "user", "content": line}]
        said: list[str] = []
        try:
            truncated = asyncio.run(_answer(client, model, asked, said))
        except KeyboardInterrupt:
            if not terminal:  # A script would take half an answer and status 0 for a whole one.
                raise
            truncated = False
        except BenchFailed as error:
            if not terminal:
                raise
            print(f"\nferrule: {error}", file=sys.stderr)
            continue
        print("\n" * terminal, flush=True)
        if truncated:
            print("ferrule: The answer was cut at the server's limit on tokens.", file=sys.stderr)
        if answer := "".join(said):  # Many templates refuse two turns of the user in a row.
            history = [*asked, {"role": "assistant", "content": answer}]


def _read(terminal: bool) -> str | None:
    """The next line, or None at the end. Ctrl-C drops what was typed, as in a shell."""
    try:
        return input("> " * terminal)
    except EOFError:
        print(end="\n" * terminal)
        return None
    except KeyboardInterrupt:
        if not terminal:
            raise
        print()
        return ""


async def _answer(client: Client, model: str, asked: list[dict[str, str]], said: list[str]) -> bool:
    """Says if a limit on tokens cut the answer.

    Adds to `said` as it prints, so that an interrupted answer is kept as far as it came.
    """
    body = {"model": model, "messages": asked, "stream": True}
    reasoned = truncated = False
    async with aclosing(generate(client, CHAT, body)) as pieces:
        async for piece in pieces:
            reasoned |= bool(piece.reasoning)
            truncated |= piece.truncated
            separator = "\n\n" if reasoned and piece.text and not said else ""
            if piece.text:
                said.append(piece.text)
            print(printable(piece.reasoning + separator + piece.text), end="", flush=True)
    return truncated
