"""The prompt of a reranker that generates: it is asked about a document, and says yes or no."""

from typing import Any

from ferrule.text.control import Pieces
from ferrule.text.template import ChatTemplate

# Qwen3-Reranker was trained on these very words, and its first release has them in no file.
QWEN_SYSTEM = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".'
)
QWEN_INSTRUCT = "Given a web search query, retrieve relevant passages that answer the query"
QWEN_LABEL = "<Document>"


def takes_pairs(template: ChatTemplate) -> bool:
    """Whether the template itself lays out a query and a document."""
    return _has_roles(template) or QWEN_LABEL in template.source


def render_pair(
    template: ChatTemplate, query: str, document: str, instruct: str, cue: bool
) -> Pieces:
    """`cue` is the template's add_generation_prompt."""
    if not takes_pairs(template):
        text = (
            f"<Instruct>: {instruct or QWEN_INSTRUCT}\n<Query>: {query}\n{QWEN_LABEL}: {document}"
        )
        chat = [_message("system", QWEN_SYSTEM), _message("user", text)]
        return template.render(chat, kwargs={"enable_thinking": False})
    chat = [_message("query", query), _message("document", document)]
    if instruct and _has_roles(template):  # SGLang's template goes by the messages' places.
        chat.insert(0, _message("system", instruct))
    kwargs = {"instruct": instruct} if instruct else {}
    return template.render(chat, kwargs=kwargs, add_generation_prompt=cue)


def render_text(template: ChatTemplate, text: str, prompt: str, cue: bool) -> Pieces:
    chat = [_message("system", prompt)] if prompt else []
    return template.render([*chat, _message("user", text)], add_generation_prompt=cue)


def _has_roles(template: ChatTemplate) -> bool:
    def names(role: str) -> bool:
        return f'"{role}"' in template.source or f"'{role}'" in template.source

    return names("query") and names("document")


def _message(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}
