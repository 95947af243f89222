"""Stands in for a model under a grammar: follows a given text, or samples at random."""

import asyncio
import random

import numpy as np

from ferrule.text.checker import GrammarChecker
from ferrule.text.matcher import GrammarCompiler
from ferrule.text.spellings import spellings_of


class Compiler(GrammarCompiler):
    """The worker's compiler and the front end's check in one."""

    def __init__(self, tokenizer, size, end_ids):
        super().__init__(spellings_of(tokenizer, size, end_ids), end_ids)
        self._checker = GrammarChecker(tokenizer, size, end_ids)

    def validate(self, grammar, field):
        asyncio.run(self._checker.check(grammar, field))


def allowed(matcher):
    return np.flatnonzero(np.unpackbits(matcher.mask().view(np.uint8), bitorder="little")).tolist()


def accepts(compiler, grammar, token_ids):
    """Whether the masks let a model write these tokens and then end."""
    matcher = compiler.matcher(grammar)
    for token_id in token_ids:
        if token_id not in allowed(matcher):
            return False
        matcher.advance([token_id])
    return compiler.end_ids <= set(allowed(matcher))


def wander(compiler, grammar, seed, favourites=()):
    """A random output, with its end token. `favourites` are tokens that lead towards the end."""
    rng, matcher, output = random.Random(seed), compiler.matcher(grammar), []
    while not output or output[-1] not in compiler.end_ids:
        assert len(output) < 5000, f"seed {seed} does not end"
        choices = allowed(matcher)
        liked = sorted(set(favourites).intersection(choices))
        output.append(rng.choice(liked if liked and rng.random() < 0.3 else choices))
        matcher.advance(output[-1:])
    return output
