"""The model that a draft is made for: its tokenizer, its vocabulary's weights and its identity."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from ferrule.core.errors import StartError
from ferrule.core.program import Linear, Weight
from ferrule.core.settings import Settings
from ferrule.models import build_program
from ferrule.text.generation import end_token_ids
from ferrule.text.tokenizer import Tokenizer
from ferrule.weights.checkpoint import Checkpoint
from ferrule.weights.config import read_config
from ferrule.weights.floats import to_float32
from ferrule.weights.forms import Quantized
from ferrule.weights.hub import find_model, find_tokenizer
from ferrule.weights.schemes import read_scheme
from ferrule.weights.tensors import list_tensors


class Target:
    def __init__(self, settings: Settings) -> None:
        where = (settings.revision, settings.download_dir)
        self.folder = find_model(settings.model_path, *where)
        config = read_config(self.folder, settings.json_model_override_args)
        self.program = build_program(config, None if settings.dtype == "auto" else settings.dtype)
        words = find_tokenizer(settings, self.folder)
        if not (words / "tokenizer.json").exists():
            raise StartError(f"{words} has no tokenizer.json; name one with --tokenizer-path.")
        self.tokenizer = Tokenizer(words)
        self.end_tokens = end_token_ids(self.folder, config, self.tokenizer)
        self._load_format = settings.load_format
        scheme = read_scheme(self.folder, config)
        self._checkpoint = Checkpoint(self.folder, self.program, scheme, settings.load_format)

    def fingerprint(self) -> str:
        """A digest of the start of each tensor: fine-tunes share a config, and copies move."""
        digest = hashlib.sha256()
        for _, stored in sorted(list_tensors(self.folder, self._load_format).items()):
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
        values = to_float32(part.expand() if isinstance(part, Quantized) else part)
        return np.require(values[: self.tokenizer.size], requirements="W")
