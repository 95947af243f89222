"""From the flags to a draft model: its program, its weights' form and its tokens."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ferrule.config.settings import Settings
from ferrule.models import drafts
from ferrule.program.program import Program
from ferrule.utils.errors import StartError
from ferrule.weights.checkpoint import Checkpoint
from ferrule.weights.config import read_config
from ferrule.weights.dummy import DummyCheckpoint
from ferrule.weights.hub import find_model, find_tokenizer
from ferrule.weights.schemes import FLOAT, Scheme, read_scheme
from ferrule.weights.stored import Stored
from ferrule.weights.tensors import list_tensors
from ferrule.weights.token_map import read_token_map, vocabulary_fingerprint


@dataclass(frozen=True)
class Draft:
    folder: Path
    config: dict[str, Any]
    target: Program  # with the ops that store the hidden states that the draft reads
    program: Program
    scheme: Scheme
    token_map: tuple[int, ...]
    stored: dict[str, Stored] | None = None  # as in Checkpoint


def find_draft(settings: Settings, weights: bool) -> Path | None:
    if not (name := settings.speculative_draft_model_path):
        return None
    with _as_draft_error():
        revision = settings.speculative_draft_model_revision
        return find_model(name, revision, settings.download_dir, weights)


def read_draft(
    settings: Settings,
    target: Program,
    target_folder: Path,
    target_config: dict[str, Any],
    native: bool,
    weights: bool,
    stored: dict[str, Stored] | None = None,
) -> Draft | None:
    """Reads configs and, if `weights`, the names of the tensors. Raises StartError.

    `stored` stands for the tensors in the target's folder.
    """
    algorithm = settings.speculative_algorithm
    if algorithm == "AUTO" and native and _tries_own_layer(settings, target_config):
        algorithm = "NEXTN"
    if algorithm in ("AUTO", "NONE", "NGRAM"):
        return None
    own = find_draft(settings, weights)
    has_mtp = algorithm in ("EAGLE", "NEXTN") and drafts.mtp_layer(target_config)
    if not (own or has_mtp):
        raise StartError(
            f"--speculative-algorithm {algorithm} needs --speculative-draft-model-path for this "
            "model; `ferrule train-draft` makes an EAGLE draft, and NGRAM needs none."
        )
    folder, tokenizer = own or target_folder, find_tokenizer(settings, target_folder)
    with _as_draft_error():
        config = read_config(folder) if own else target_config
        stored = stored if folder == target_folder else None
        names = (stored or list_tensors(folder, settings.load_format)) if weights else None
        pair = _pair(algorithm, target, config, names)
        if pair.draft.recurrences:
            raise StartError(
                f"It has recurrent layers, and so cannot draft as {algorithm}; use a draft with "
                "attention alone, or --speculative-algorithm NGRAM."
            )
        if algorithm == "STANDALONE":
            fingerprints = {vocabulary_fingerprint(folder), vocabulary_fingerprint(tokenizer)}
            if len(fingerprints - {None}) > 1:
                raise StartError("Its tokenizer is not the model's, so it cannot draft for it.")
        asked = settings.speculative_draft_model_quantization
        scheme = read_scheme(folder, config, "auto" if asked == "unquant" else asked)
        if asked == "auto" and native and scheme == FLOAT:
            scheme = read_scheme(folder, config, "int8")
    program, ids = pair.draft, tuple[int, ...]()
    if name := settings.speculative_token_map:
        ids = read_token_map(name, target.outputs["logits"].width, tokenizer)
        ids = tuple(i for i in ids if i < program.outputs["logits"].width)
        if not ids:
            raise StartError(f"--speculative-token-map: the draft knows no token of {name}.")
        program = drafts.with_head_rows(program, ids)
    return Draft(folder, config, pair.target, program, scheme, ids, stored)


def open_draft(
    draft: Draft, lender: Checkpoint, load_format: str
) -> tuple[Checkpoint, Sequence[int]]:
    """The draft's checkpoint, and the token that each column of its logits stands for."""
    width, vocab = draft.program.outputs["logits"].width, draft.program.inputs["token_ids"].size
    with _as_draft_error():
        checkpoint = (
            DummyCheckpoint(draft.program, draft.scheme)
            if load_format == "dummy"
            else Checkpoint(
                draft.folder, draft.program, draft.scheme, load_format, draft.target, draft.stored
            )
        )
        checkpoint.lender, lender.lender = lender, checkpoint
        offsets = checkpoint.integers("d2t")
        if draft.token_map or offsets is None:
            if width < vocab and not draft.token_map and load_format != "dummy":
                raise StartError("Its head scores part of the vocabulary, and it has no d2t.")
            return checkpoint, draft.token_map or range(width)
        ids = [column + offset for column, offset in enumerate(offsets.ravel().tolist())]
        if len(ids) != width or len(set(ids)) != width or not 0 <= min(ids) <= max(ids) < vocab:
            raise StartError(f"Its d2t must give {width} distinct token ids below {vocab}.")
        return checkpoint, ids


def _tries_own_layer(settings: Settings, config: dict[str, Any]) -> bool:
    """Its hidden states enlarge a page, which a peer or a memory pool would have to allow for."""
    shares_pages = settings.disaggregation_mode != "null" or settings.memory_pool
    return not shares_pages and settings.load_format != "dummy" and drafts.names_mtp_layer(config)


def _pair(
    algorithm: str, target: Program, config: dict[str, Any], names: Collection[str] | None
) -> drafts.Pair:
    def has(tensor: str, usually: object) -> bool:
        return bool(usually) if names is None else tensor in names or f"model.{tensor}" in names

    is_eagle3 = any(has(f"{layer}.hidden_norm.weight", False) for layer in ("midlayer", "layers.0"))
    kind = "EAGLE3" if is_eagle3 else "EAGLE"
    if has("fc.weight", False) and algorithm.replace("NEXTN", "EAGLE") != kind:
        raise StartError(f"It is an {kind} draft; use --speculative-algorithm {kind}.")
    if algorithm == "STANDALONE":
        return drafts.standalone(target, config)
    if algorithm == "EAGLE3":
        own_head = has("lm_head.weight", config.get("draft_vocab_size"))
        return drafts.eagle3(target, config, own_head)
    if drafts.mtp_layer(config):
        return drafts.nextn(target, config)
    if not has("fc.weight", True):
        raise StartError("It has no fc.weight; an ordinary model drafts as STANDALONE.")
    return drafts.eagle(target, config, has("fc.bias", True))


@contextmanager
def _as_draft_error() -> Iterator[None]:
    try:
        yield
    except StartError as error:
        raise StartError(f"The draft model cannot be used. {error}") from None
