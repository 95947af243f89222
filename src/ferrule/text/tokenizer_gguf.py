"""Turns the vocabulary in a GGUF file into a `tokenizers` tokenizer with the original's ids."""

from collections.abc import Container
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from ferrule.config.flags import quoted
from ferrule.text import tokenizer_model
from ferrule.utils.errors import StartError
from ferrule.weights.gguf import vocabulary
from ferrule.weights.gguf.header import damaged_gguf
from ferrule.weights.gguf.model import GgufModel
from ferrule.weights.gguf.vocabulary import PREFIX, GgufTokens

_ADVICE = "Name the model that it was made from with --tokenizer-path."
_SPACE = "\u2581"

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _words(digits: int, marks: str = "") -> str:
    """GPT-4's pattern, with numbers cut after so many digits."""
    word, signs = rf"{_LEAD}[\p{{L}}{marks}]+", rf" ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*"
    return "|".join([_SUFFIX, word, rf"\p{{N}}{{1,{digits}}}", signs, _SPACES])


def _cased_words(digits: int, suffix: str = "") -> str:
    """GPT-4o's, which also cuts before a capital."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return "|".join([words, rf"\p{{N}}{{1,{digits}}}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


class _PreTokenizer(NamedTuple):
    words: str | None = None  # the pattern that splits a text, if it is not GPT-2's
    lone_digits: bool = False
    nfc: bool = False
    ignore_merges: bool = False  # a word that is a token is never made of smaller ones


# The file holds only a name for all this.
_PRE_TOKENIZERS = {
    name: rules
    for names, rules in {
        "gpt-2 phi-2 granite-docling": _PreTokenizer(),
        "mpt olmo": _PreTokenizer(nfc=True),
        "smollm refact starcoder": _PreTokenizer(lone_digits=True),
        "llama-bpe llama3 llama-v3 lfm2": _PreTokenizer(_words(3), ignore_merges=True),
        "dbrx smaug-bpe": _PreTokenizer(_words(3)),
        "qwen2 deepseek-r1-qwen": _PreTokenizer(_words(1), nfc=True),
        "qwen35": _PreTokenizer(_words(1, r"\p{M}"), nfc=True),
        "tekken pixtral": _PreTokenizer(_cased_words(1), ignore_merges=True),
        "gpt-4o llama4": _PreTokenizer(_cased_words(3, f"{_SUFFIX}?"), ignore_merges=True),
    }.items()
    for name in names.split()
}


def convert(model: GgufModel) -> tuple[Tokenizer, dict[int, AddedToken]]:
    """The tokenizer, and by id the tokens that are still to be added to it."""
    kind, tokens = model.get(f"{PREFIX}model", ""), vocabulary.read_tokens(model)
    if kind == "llama":
        return _sentencepiece(model, tokens)
    if kind not in ("gpt2", "gemma4"):
        raise StartError(
            f"{model.path} has a tokenizer of the kind {quoted(kind)}, which is not one of gpt2, "
            f"llama, gemma4. {_ADVICE}"
        )
    backend = _byte_level(model, tokens) if kind == "gpt2" else _with_byte_fallback(model, tokens)
    return backend, {
        i: AddedToken(tokens.texts[i], special=own != vocabulary.USER_DEFINED, normalized=False)
        for i, own in enumerate(tokens.kinds)
        if own not in (vocabulary.NORMAL, vocabulary.BYTE)
    }


def _byte_level(model: GgufModel, tokens: GgufTokens) -> Tokenizer:
    if not (rules := _PRE_TOKENIZERS.get(name := model.get(f"{PREFIX}pre", "default"))):
        raise StartError(
            f"{model.path} has the pre-tokenizer {quoted(name)}, which is not one of "
            f"{', '.join(_PRE_TOKENIZERS)}. {_ADVICE}"
        )
    backend = _bpe(model, tokens, ignore_merges=rules.ignore_merges)
    if model.get(f"{PREFIX}normalizer.nfc", rules.nfc):
        backend.normalizer = normalizers.NFC()
    stages: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] * rules.lone_digits
    if rules.words:
        stages.append(pre_tokenizers.Split(Regex(rules.words), "isolated"))
    stages.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not rules.words))
    backend.pre_tokenizer = pre_tokenizers.Sequence(stages)
    backend.decoder = decoders.ByteLevel()
    return backend


def _with_byte_fallback(model: GgufModel, tokens: GgufTokens) -> Tokenizer:
    """SentencePiece's spelling, with merges in place of scores."""
    backend = _bpe(model, tokens, byte_fallback=True)
    backend.normalizer = normalizers.Replace(" ", _SPACE)
    stages = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(stages)
    return backend


def _bpe(model: GgufModel, tokens: GgufTokens, **options: Any) -> Tokenizer:
    vocab = {text: token_id for token_id, text in enumerate(tokens.texts)}
    merges = [_pair(model, merge, vocab) for merge in model.items(f"{PREFIX}merges", str)]
    if not merges:
        raise StartError(f"{model.path} has no {PREFIX}merges. {_ADVICE}")
    try:
        return Tokenizer(models.BPE(vocab, merges, **options))
    except Exception:  # the library has no narrower type
        raise damaged_gguf(model.path, "a merge names a token that is missing") from None


def _pair(model: GgufModel, merge: str, vocab: Container[str]) -> tuple[str, str]:
    left, _, right = merge.partition(" ")
    if left + right not in vocab:  # The library may panic over that.
        raise damaged_gguf(model.path, f"the merge {quoted(merge)} makes no token")
    return left, right


def _sentencepiece(model: GgufModel, tokens: GgufTokens) -> tuple[Tokenizer, dict[int, AddedToken]]:
    """Puts the tokenizer.model together again."""
    from sentencepiece import sentencepiece_model_pb2

    texts, kinds = tokens
    scores = model.items(f"{PREFIX}scores", float)[: len(texts)]
    if len({s for s, kind in zip(scores, kinds, strict=False) if kind == vocabulary.NORMAL}) < 2:
        # A file made from tokenizer.json has no real scores. SentencePiece numbers pieces by them.
        scores = [-float(token_id) for token_id in range(len(texts))]
    if len(scores) < len(texts):
        raise damaged_gguf(model.path, f"{PREFIX}scores has fewer items than there are tokens")
    if vocabulary.UNKNOWN not in kinds:
        unknown = model.get(f"{PREFIX}unknown_token_id", 0)
        if not 0 <= unknown < len(kinds):
            raise damaged_gguf(model.path, f"{PREFIX}unknown_token_id is no token's id")
        kinds[unknown] = vocabulary.UNKNOWN
    proto = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    for text, score, kind in zip(texts, scores, kinds, strict=True):
        proto.pieces.add(piece=text, score=score, type=kind)
    trainer, spec = proto.trainer_spec, proto.normalizer_spec
    trainer.model_type, trainer.byte_fallback = trainer.BPE, vocabulary.BYTE in kinds
    spec.add_dummy_prefix = model.get(f"{PREFIX}add_space_prefix", True)
    spec.remove_extra_whitespaces = model.get(f"{PREFIX}remove_extra_whitespaces", False)
    legacy = model.get(f"{PREFIX}metaspace.prepend_scheme", "") != "first"
    backend = tokenizer_model.convert(proto, {}, {"legacy": legacy})
    markers = tokenizer_model.marker_tokens(proto, backend)
    if model.get("general.architecture", "") == "phi3":  # Its markers take in the space after them.
        stripping = [i for i in markers if texts[i] not in ("<unk>", "<s>", "<|endoftext|>")]
        markers |= {i: AddedToken(texts[i], rstrip=True, special=True) for i in stripping}
    return backend, markers
