"""Checks that tool calls survive a round trip through chat templates.

    python benchmarks/templates.py FOLDER [--grammars TOKENIZER_FOLDER]

Each template in the folder writes some calls, which are then parsed whole, a character at a time,
and cut in two at every place. A template is "refused" if requests with tools would get a 400,
"cut off" if a call is marked as unfit to run, and "wrong" if it differs with no sign of that.
With --grammars, the grammars for forced and for strict calls must also accept what it writes.
"""

import argparse
import json
import logging
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from ferrule.text.matcher import GrammarCompiler
from ferrule.text.parsers import ModelFormats
from ferrule.text.parsers.probe import TemplateProbe, parse_whole, tools_for
from ferrule.text.sandbox import compile_template
from ferrule.text.spellings import spellings_of
from ferrule.text.tokenizer import Tokenizer
from ferrule.utils.errors import BadRequest, GrammarError

# A template comes without its model's end tokens. The one that follows an answer is found by
# the probe; these are the others, which end a turn of calls or follow other markup.
ENDS = ["</s>", "<|call|>", "<|eom_id|>", "<|calls|>", "<|tool_response>", "<|END_OF_TURN_TOKEN|>"]
ENDS += ["<|end|>\n", "<|eot_id|>"]
CODE = 'def f(x):\n\tif x < 1 and y["a"] > 2:\n\t\treturn \'\\n\', {"k": (1, 2)}  # \u00e9\u4e16'
NESTED = {"at": {"lat": -1.5, "tags": ["a b", "c"]}, "rows": [{"n": 1, "ok": False}], "zip": "01"}
WEATHER = ("get_weather", {"city": "S\u00e3o Paulo", "days": 3, "exact": True, "note": "true"})
CASES = {
    "plain": ("", [WEATHER]),
    "no arguments": ("", [("get", {})]),
    "text": ("Let me see [1], {or} <not>.", [WEATHER]),
    "nested": ("", [("plan", NESTED)]),
    "multi-line": ("", [("write_file", {"body": CODE, "path": "a/b.py"})]),
    "parallel": ("", [WEATHER, ("get", {}), ("get_time", {"zone": "UTC"})]),
}
THOUGHT = "The user asks, so I think."


def render(template, messages, tools, variables, add_generation_prompt):
    given = {"bos_token": "<s>", "eos_token": "</s>", "documents": None, **variables}
    try:
        return template.render(
            given, messages=messages, tools=tools, add_generation_prompt=add_generation_prompt
        )
    except Exception as error:
        raise BadRequest(str(error)) from None


def replies(probe):
    """Each case that the template can write, as (name, content, calls, the model's text)."""
    for case, (content, calls) in CASES.items():
        for thought in ("", THOUGHT) if case == "plain" else ("",):
            text = probe.reply(content, calls, thought)
            if all(name in text for name, _ in calls) and thought in text:
                yield case + " after reasoning" * bool(thought), content, calls, text


def schemas(calls):
    return {t["function"]["name"]: t["function"]["parameters"] for t in tools_for(calls)}


def prompt_for(formats, text):
    """The prompt's end: some templates open the reasoning only there, and not in past turns."""
    think = formats.reply_format("").text.think.strip()
    return think if THOUGHT in text and think not in text else ""


def round_trip(formats, content, calls, text):
    """The verdict on one reply."""
    form = formats.reply_format(prompt_for(formats, text), tools=schemas(calls))
    whole = thought, said, got = parse_whole(form, [text])
    cuts = [text, *([text[:cut], text[cut:]] for cut in range(1, len(text)))]
    if any(parse_whole(form, chunks) != whole for chunks in cuts):
        return "wrong"
    if got is None:
        return "cut off"
    # gpt-oss keeps the text beside a call as reasoning, and some templates drop it.
    expected = [part for part in (THOUGHT, content) if part and part in text]
    kept = [part.strip() for part in (thought, said) if part.strip()]
    same = json.dumps(got, sort_keys=True) == json.dumps(calls, sort_keys=True)
    return "right" if same and kept == expected and THOUGHT not in said else "wrong"


def grammar_problem(formats, tokenizer, compiler, calls, text):
    """The first grammar that does not let the model write this text."""
    # A reply that starts by closing its reasoning has had that much from its prompt.
    end_think = formats.reply_format("").text.end_think
    tools, text = schemas(calls), text.removeprefix(end_think).lstrip(" ")
    for name, options in (("forced", {"forced": True}), ("strict", {"strict": set(tools)})):
        try:
            matcher = compiler.matcher(
                formats.reply_format(prompt_for(formats, text), tools=tools, **options).grammar
            )
            matcher.advance(tokenizer.encode(text, add_special_tokens=False))
            if not (matcher.mask() & compiler.end_mask).any():
                return f"{name}: cannot end"
        except GrammarError as error:
            return f"{name}: {error}"
    return None


def check(path, tokenizer, compiler):
    """A template's verdict, and the reason for it."""
    source = path.read_text()
    rendering = partial(render, compile_template(source))
    probe = TemplateProbe(rendering, source, ENDS)
    if not probe.writes_calls():
        return "cannot write a call", ""
    formats = ModelFormats(tokenizer, source, render=rendering, ends=ENDS)
    try:
        verdicts = {round_trip(formats, *rest): case for case, *rest in replies(probe)}
    except BadRequest as error:
        return "refused", str(error)
    for verdict in ("wrong", "cut off"):
        if verdict in verdicts:
            return verdict, verdicts[verdict]
    for case, _, calls, text in replies(probe) if compiler else ():
        wanted = case.startswith(("plain", "parallel"))
        if wanted and (problem := grammar_problem(formats, tokenizer, compiler, calls, text)):
            return "right, but not under a grammar", f"{case}, {problem}"
    return "right", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--grammars", type=Path, metavar="TOKENIZER_FOLDER")
    parser.add_argument("--only", default="*", help="a glob for the files' names")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    tokenizer, compiler = SimpleNamespace(added_tokens={}), None
    if args.grammars:
        tokenizer, ends = Tokenizer(args.grammars), frozenset([0])
        compiler = GrammarCompiler(spellings_of(tokenizer, tokenizer.size, ends), ends)
    counts = defaultdict(int)
    for path in sorted(args.folder.rglob(f"{args.only}.jinja")):
        verdict, reason = check(path, tokenizer, compiler)
        counts[verdict] += 1
        if reason:
            print(f"{path.relative_to(args.folder)}: {verdict} ({reason})")
    print(", ".join(f"{count} {verdict}" for verdict, count in sorted(counts.items())))
    right = sum(count for verdict, count in counts.items() if verdict.startswith("right"))
    able = sum(counts.values()) - counts["cannot write a call"]
    print(f"{right} of {able} round-trip ({right / max(able, 1):.1%})")
    return 1 if counts["wrong"] or right < 0.95 * able else 0


if __name__ == "__main__":
    sys.exit(main())
