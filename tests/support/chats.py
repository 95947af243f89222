"""Parses chat requests as a server would, with no worker behind it."""

from types import SimpleNamespace

from ferrule.config.settings import Settings
from ferrule.dialects.generation import Generation
from ferrule.dialects.openai.chat import ChatCompletions
from ferrule.dialects.openai.chat_body import ChatBody
from ferrule.engine.input.json_body import convert_body
from ferrule.engine.input.processor import InputProcessor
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
    return InputProcessor(
        SimpleNamespace(settings=settings, checkpoint=checkpoint, plan=plan, dp_ranks=[None])
    )


def chat_call(processor, **body):
    generation = Generation(ChatCompletions(convert_body(body, ChatBody), processor))
    generation.prepare()
    return generation


def chat_prompt(processor, messages, **body):
    return chat_call(processor, messages=messages, **body).seq_inputs[0].request.prompt.tolist()
