"""How far a checkpoint's logprobs are from those that transformers gives it."""

import json

import numpy as np
import torch

from tests.support.driver import Driver
from tests.support.families.small_model import from_pretrained
from tests.support.oracle import model_scores, random_tokens

TOKENS = random_tokens(300)


def scores(folder, overrides=None, tokens=TOKENS, **options):
    changes = json.dumps(overrides or {})
    with Driver(folder, json_model_override_args=changes, cpu_threads=1, **options) as driver:
        return driver.score(tokens)[0]


class Judge:
    def __init__(self, folder, load=from_pretrained, adjust=lambda model: None):
        def reference(dtype):
            model = load(folder, dtype)
            adjust(model)
            return model_scores(model, TOKENS)[0]

        self.expected = reference(torch.float32)
        self._unit = self._quantile(reference(torch.bfloat16))

    def error(self, logprobs):
        """In units of the error that transformers itself makes in bf16.

        Rounding tips a near-tie between experts for a few tokens in a hundred, and moves their
        logits far. So the measure is the error that one token in five exceeds, not the mean.
        """
        return self._quantile(logprobs) / self._unit

    def mean_error(self, logprobs):
        return np.abs(logprobs - self.expected[: len(logprobs)]).mean()

    def _quantile(self, logprobs):
        return np.quantile(np.abs(logprobs - self.expected[: len(logprobs)]), 0.8)
