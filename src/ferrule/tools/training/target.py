"""The model that a draft is made for: its tokenizer, its vocabulary's weights and its identity."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from ferrule.config.settings import Settings
from ferrule.models import build_program
from ferrule.program.ops import Linear
from ferrule.program.parameters import Weight
from ferrule.runner.files import fetch_model
from ferrule.text.generation import end_token_ids
from ferrule.text.tokenizer import Tokenizer
from ferrule.weights.checkpoint import Checkpoint
from ferrule.weights.config import read_config
from ferrule.weights.floats import to_float32
from ferrule.weights.forms import Coded
from ferrule.weights.hub import find_tokenizer
from ferrule.weights.identity import checkpoint_digest, digest_of, tokenizer_digest
from ferrule.weights.schemes import read_scheme
from ferrule.weights.tensors import list_tensors


class Target:
    def __init__(self, settings: Settings) -> None:
        self.folder = fetch_model(settings)
        config = read_config(self.folder, settings.json_model_override_args)
        self.program = build_program(config, None if settings.dtype == "auto" else settings.dtype)
        self.tokenizer = Tokenizer(find_tokenizer(settings, self.folder))
        self.end_tokens = end_token_ids(self.folder, config, self.tokenizer)
        self._settings, self._config = settings, config
        scheme = read_scheme(self.folder, config)
        self._checkpoint = Checkpoint(self.folder, self.program, scheme, settings.load_format)

    def identity(self) -> str:
        """A digest of all that decides the stored tokens and states, wherever the files lie."""
        settings = self._settings
        checkpoint = checkpoint_digest(self.folder, self._config, settings.load_format)
        numerics = self.program.dtype, settings.quantization, settings.kv_cache_dtype
        return digest_of([checkpoint, tokenizer_digest(self.tokenizer.folder), numerics])

    def sampled_digest(self) -> str:
        """Of the start of each tensor. A run.json of version 1 knows its model by no more."""
        digest = hashlib.sha256()
        for _, stored in sorted(list_tensors(self.folder, self._settings.load_format).items()):
            digest.update(stored.read().flat[:1024].tobytes())
        return digest.hexdigest()[:32]

    def vocabulary(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """The embedding without its scale, and the head times its own, for the tokenizer's ids."""
        head = self.program.ops[-1]
        assert isinstance(head, Linear)
        embedding = self._floats(self.program.embedding)
        if head.weight == self.program.embedding and head.scale == 1:
            return embedding, embedding
        return embedding, self._floats(head.weight) * np.float32(head.scale)

    def _floats(self, weight: Weight) -> NDArray[np.float32]:
        (part,) = self._checkpoint.matrix(weight).parts
        values = to_float32(part.expand() if isinstance(part, Coded) else part)
        return np.require(values[: self.tokenizer.size], requirements="W")
