"""Writes a small SentencePiece tokenizer, with whatever markers a test needs."""

import io
import json

import sentencepiece
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

CORPUS = ["hello world, the weather is fine", 'naïve café {"name": "get", "arguments": {}}'] * 3


def write_sentencepiece(folder, special=(), plain=(), metaspace=False, **config):
    """Llama 2's layout: ▁ for a space, a token for each byte, and a start token before the text."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(CORPUS, trainers.BpeTrainer(show_progress=False))
    learned = json.loads(learner.to_str())["model"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), *learned["vocab"]]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    merges = [tuple(merge) for merge in learned["merges"]]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    stages = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    stages.append(decoders.Strip(" ", left=1))
    tokenizer.decoder = decoders.Metaspace() if metaspace else decoders.Sequence(stages)
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", *special])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in plain])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"bos_token": "<s>", "eos_token": {"__type": "AddedToken", "content": "</s>"}}
    config = {"tokenizer_class": "PreTrainedTokenizerFast"} | named | config
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def write_tokenizer_model(folder, **options):
    """A tokenizer.model from SentencePiece's own trainer, by default with Llama 2's options."""
    llama = {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
        "character_coverage": 1.0,
        "vocab_size": 400,
    }
    lines = [*CORPUS, "你好世界 你好", "if x:      return    <s> 0x41", "aaaa aaa the then there"]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        hard_vocab_limit=False,
        minloglevel=2,
        num_threads=1,
        **llama | options,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
