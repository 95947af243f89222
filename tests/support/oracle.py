"""Hugging Face transformers as the judge of what a checkpoint should give."""

from pydoc_data.topics import topics

import numpy as np
import torch
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.driver import Driver

SMALL = {
    "vocab_size": 301,
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}


def random_model(model_type, precision=torch.bfloat16, **config):
    """Weights large enough that every part of the network moves the logits.

    They are rounded to `precision`, so that Ferrule and the oracle compute with the same values.
    """
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(model_type, **SMALL | config), dtype=torch.float32
    )
    return randomize(model, precision)


def randomize(model, precision=torch.bfloat16):
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim > 1:
                weight.normal_(0, 1.3 * weight.shape[-1] ** -0.5)
            elif name.endswith("bias"):
                weight.normal_(0, 0.3)
            else:
                weight.add_(0.2 * torch.randn_like(weight))
            weight.copy_(weight.to(precision))
    return model.eval()


class Oracle:
    """Measures an error in units of the one that transformers itself makes in bf16.

    Right arithmetic stays under 1, since we round in fewer places. A wrong rule is far above it.
    """

    def __init__(self, folder, tokens=None):
        self.tokens = tokens or random_tokens(300)
        self.expected, _ = reference_scores(folder, self.tokens)
        rounded, _ = reference_scores(folder, self.tokens, torch.bfloat16)
        self.unit = np.abs(rounded - self.expected).mean()

    def error(self, folder, **options):
        with Driver(folder, **options) as driver:
            logprobs, _ = driver.score(self.tokens)
        return np.abs(logprobs - self.expected).mean() / self.unit


class Int8Inputs(torch.overrides.TorchFunctionMode):
    """In this context, linears round each 32 inputs to 8 bits, as the integer kernels do."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear:
            spans = args[0].unflatten(-1, (-1, 32))
            scales = spans.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
            args = ((spans / scales).round() * scales).flatten(-2), *args[1:]
        return function(*args, **kwargs or {})


def reference_scores(folder, tokens, dtype=torch.float32):
    """As Driver.score."""
    return model_scores(AutoModelForCausalLM.from_pretrained(folder, dtype=dtype), tokens)


def model_scores(model, tokens):
    with torch.no_grad():
        logprobs = model(torch.tensor([tokens])).logits[0, :-1].float().log_softmax(-1).numpy()
    return logprobs[np.arange(len(tokens) - 1), tokens[1:]], logprobs.argmax(-1)


def random_tokens(count, vocab=SMALL["vocab_size"]):
    return np.random.default_rng(0).integers(vocab, size=count).tolist()


def real_text_tokens(folder, count):
    """English prose that every Python installation has: the language reference."""
    text = "\n".join(topics[name] for name in ("objects", "execmodel", "exceptions", "types"))
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    assert len(tokens) >= count
    return tokens[:count]
