"""Parses chat requests as a server would, with no worker behind it."""

from types import SimpleNamespace

from ferrule.api.openai.chat import ChatCall
from ferrule.api.openai.chat_body import ChatBody
from ferrule.config.settings import Settings
from ferrule.engine.input.decoding import convert_body
from ferrule.engine.input.parser import Parser
from ferrule.protocol.plan import Vocab
from ferrule.text.template import ChatTemplate


def chat_parser(tokenizer, template_file=None, context=99999, **settings):
    checkpoint = SimpleNamespace(
        tokenizer=tokenizer,
        template=ChatTemplate(tokenizer, template_file and str(template_file)),
        sampling_defaults={},
        end_tokens=frozenset([2]),
    )
    plan = SimpleNamespace(context_length=context, vocab=Vocab(tokenizer.size, tokenizer.size))
    settings = Settings(model_path="m", **settings)
    return Parser(
        SimpleNamespace(settings=settings, checkpoint=checkpoint, plan=plan, dp_ranks=[None])
    )


def chat_call(parser, **body):
    return ChatCall(parser, convert_body(body, ChatBody))


def chat_prompt(parser, messages, **body):
    return chat_call(parser, messages=messages, **body).seq_inputs[0].request.prompt
