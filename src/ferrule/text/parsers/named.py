"""The syntaxes behind SGLang's parser names, for a template that cannot be probed."""

from ferrule.text.parsers.syntax import (
    ARGUMENTS,
    ID,
    INDEX,
    KEY,
    NAME,
    OBJECT,
    VALUE,
    ArgumentSyntax,
    CallSyntax,
    TextSyntax,
)

Syntaxes = tuple[CallSyntax, ...]

_OBJECT = f'{{"name": "{NAME}", "arguments": {ARGUMENTS}}}'
_LLAMA = _OBJECT.replace("arguments", "parameters")
_PYTHON = ArgumentSyntax((("any", f"{KEY}={VALUE}"),), ", ", python=True)
_NEXT_MESSAGE = "<|end|><|start|>assistant"


def _deepseek(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_SEP, _BEGIN, _END = map(_deepseek, ("tool sep", "tool call begin", "tool call end"))
_BEGIN_ALL, _END_ALL = _deepseek("tool calls begin"), _deepseek("tool calls end")
END_TOOL_OUTPUTS = _deepseek("tool outputs end")


def _tagged(start: str, call: str, argument: str = "", separator: str = "") -> Syntaxes:
    """Calls that each stand in tags of their own."""
    arguments = ArgumentSyntax((("any", argument),), separator) if argument else None
    return (CallSyntax(start, call, f"\n{start}", "", _OBJECT * (OBJECT in call), arguments),)


def _listed(start: str, end: str = "") -> Syntaxes:
    return (CallSyntax(f"{start}[", OBJECT, ", ", f"]{end}", _OBJECT),)


def _python(start: str, end: str) -> Syntaxes:
    call = f"{NAME}({ARGUMENTS})"
    return (CallSyntax(f"{start}[", call, ", ", f"]{end}", "", _PYTHON, after_text=bool(start)),)


PLAIN = _tagged("<tool_call>\n", f"{OBJECT}\n</tool_call>")
"""For a template with no tools, whose prompt describes this syntax."""

_GLM = _tagged(
    "<tool_call>",
    f"{NAME}\n{ARGUMENTS}\n</tool_call>",
    f"<arg_key>{KEY}</arg_key>\n<arg_value>{VALUE}</arg_value>",
    "\n",
)
_QWEN_CODER = _tagged(
    "<tool_call>\n<function=",
    f"{NAME}>\n{ARGUMENTS}\n</function>\n</tool_call>",
    f"<parameter={KEY}>\n{VALUE}\n</parameter>",
    "\n",
)

CALL_SYNTAXES: dict[str, Syntaxes] = {
    **dict.fromkeys(("qwen", "qwen25", "hermes"), PLAIN),
    **dict.fromkeys(("glm", "glm45", "glm47"), _GLM),
    **dict.fromkeys(("qwen3_coder", "step3p5"), _QWEN_CODER),
    "llama3": (
        CallSyntax("", OBJECT, "; ", "", _LLAMA, after_text=False),
        CallSyntax("<|python_tag|>", OBJECT, "; ", "", _LLAMA),
    ),
    "mistral": (
        *_listed("[TOOL_CALLS] "),
        CallSyntax("[TOOL_CALLS]", f"{NAME}[ARGS]{ARGUMENTS}", "[TOOL_CALLS]"),
        CallSyntax("[TOOL_CALLS]", f"{NAME}[CALL_ID]{ID}[ARGS]{ARGUMENTS}", "[TOOL_CALLS]"),
    ),
    "deepseekv3": (
        CallSyntax(
            f"{_BEGIN_ALL}{_BEGIN}function{_SEP}",
            f"{NAME}\n```json\n{ARGUMENTS}\n```{_END}",
            f"\n{_BEGIN}function{_SEP}",
            _END_ALL,
        ),
    ),
    "deepseekv31": (
        CallSyntax(_BEGIN_ALL + _BEGIN, f"{NAME}{_SEP}{ARGUMENTS}{_END}", _BEGIN, _END_ALL),
    ),
    "kimi_k2": (
        CallSyntax(
            "<|tool_calls_section_begin|><|tool_call_begin|>functions.",
            f"{NAME}:{INDEX}<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|>",
            "<|tool_call_begin|>functions.",
            "<|tool_calls_section_end|>",
        ),
    ),
    # The recipient may come before the channel or after it, and some calls come in `analysis`.
    "gpt-oss": tuple(
        CallSyntax(lead + start, f"{NAME}{middle}<|message|>{ARGUMENTS}")._replace(
            after_text=bool(lead), follows_text=bool(lead)
        )
        for lead in ("", _NEXT_MESSAGE)
        for name in ("commentary", "analysis")
        for start, channel in (
            (f"<|channel|>{name} to=functions.", ""),
            (" to=functions.", f"<|channel|>{name}"),
        )
        for middle in (f"{channel} <|constrain|>json", f"{channel} json", channel)
    ),
    # Granite 3.1 is asked for the first of these tags, and writes either.
    "granite": _listed("<|tool_call|>") + _listed("<tool_call>"),
    "pythonic": _python("", "") + _python("<|python_start|>", "<|python_end|>"),
    "lfm2": _python("<|tool_call_start|>", "<|tool_call_end|>"),
    # These models' templates write calls, so their names mean the same as "auto".
    **dict.fromkeys(("apertus2509", "cohere_command4", "deepseekv32", "deepseekv4", "dots"), ()),
    **dict.fromkeys(("gemma4", "gigachat3", "hunyuan", "inkling", "interns1", "kimi_k3"), ()),
    **dict.fromkeys(("mimo", "minicpm5", "minimax-m2", "minimax-m3", "muse", "poolside_v1"), ()),
    **dict.fromkeys(("spark25", "step3", "trinity"), ()),
}

ALSO_WRITTEN = {"ipython": "llama3", "[TOOL_CALLS]": "mistral", "<|channel|>": "gpt-oss"}
"""A model whose template holds this text also writes calls in ways that the template does not."""

ANNOUNCED = {
    ("<|tool_call|>",): "granite",
    ("<tool_call>", "arguments"): "qwen",
    ("<|tool_call_start|>",): "lfm2",
    ("<|tool_calls_section_begin|>",): "kimi_k2",
    (_BEGIN_ALL, "```json"): "deepseekv3",
    (_BEGIN_ALL,): "deepseekv31",
}
"""The syntax for a template that cannot write a call, but holds all of these texts."""

_THINK = TextSyntax("<think>", "</think>")
_R1 = _THINK._replace(always_thinks=True, call_ends_reasoning=False)

TEXT_SYNTAXES: dict[str, TextSyntax | None] = {
    **dict.fromkeys(("qwen3", "deepseek-v3", "deepseek-v4", "dots", "glm45", "interns1"), _THINK),
    **dict.fromkeys(("kimi_k2", "mimo", "nanbeige", "nemotron_3", "poolside_v1"), _THINK),
    **dict.fromkeys(("qwen3-thinking", "minimax"), _THINK._replace(always_thinks=True)),
    **dict.fromkeys(("deepseek-r1", "step3", "step3p5", "gigachat35"), _R1),
    "kimi": TextSyntax("\u25c1think\u25b7", "\u25c1/think\u25b7"),
    "mistral": TextSyntax("[THINK]", "[/THINK]"),
    "apertus2509": TextSyntax("<|inner_prefix|>", "<|inner_suffix|>"),
    "gemma4": TextSyntax("<|channel>thought\n", "<channel|>"),
    "gpt-oss": TextSyntax(
        "<|channel|>analysis<|message|>",
        _NEXT_MESSAGE,
        (
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>commentary<|message|>",
        ),
        channels=True,
    ),
    # As above, the same as "auto".
    **dict.fromkeys(("cohere_command4", "hunyuan", "inkling", "kimi_k3", "minimax-m3", "muse")),
    "minimax-append-think": None,
}

REPLY_MARKUP = _THINK.markup + " ".join(
    syntax.markup for name in ("qwen", "mistral", "deepseekv3") for syntax in CALL_SYNTAXES[name]
)
"""Markup that a reply's text can hold and that starts no turn."""
