"""A very small Llama with a tokenizer of its own, as a folder and as a GGUF file."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from ferrule.text.template_files import BUILT_IN
from tests.support.checkpoints import write_llama
from tests.support.gguf_files import write_gguf
from tests.support.sentencepiece import CORPUS


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    folder = write_llama(tmp_path_factory.mktemp("source"), vocab_size=320)
    tokenizer = Tokenizer(models.BPE())
    stages = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(stages)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.add_tokens(["<think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"eos_token": "<|im_end|>", "chat_template": BUILT_IN["chatml"]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def write(source, tmp_path):
    return lambda name="model.gguf", *how, **more: write_gguf(tmp_path / name, source, *how, **more)
