"""Which files of a hub repository serving needs, and which cached snapshots hold them all."""

import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Literal
from urllib.parse import quote

import msgspec

from ferrule.utils.errors import StartError
from ferrule.utils.files import read_json, read_text, write_whole
from ferrule.weights.gguf.names import choose_gguf, gguf_models
from ferrule.weights.pipeline import plain_pipeline

SMALL_FILES = ("*config.json", "tokenizer.json", "special_tokens_map.json", "chat_template.*")
# sentence-transformers lists its stages, and keeps each in a folder such as 1_Pooling.
PIPELINE_FILES = ("modules.json", "config_sentence_transformers.json", "[0-9]*_*/config.json")
STAGE_WEIGHTS = ("[0-9]*_*/model.safetensors", "[0-9]*_*/pytorch_model.bin")
# These are read only where there is no tokenizer.json.
OTHER_TOKENIZER_FILES = (
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "tiktoken.model",
)
# The first pattern that matches anything wins. Mistral's repositories hold the weights twice,
# as model-*.safetensors and as consolidated.safetensors.
WEIGHT_FILES = (
    "model*.safetensors",
    "*.safetensors",
    "pytorch_model*.bin",
    "adapter_model.bin",
    "*.pt",
)
INDEXED = ("model.safetensors", "pytorch_model.bin")
COMMIT = re.compile(r"[0-9a-f]{40}")


class _ListedFile(msgspec.Struct):
    size: int


class _Listing(msgspec.Struct):
    """The client's record of a commit's files."""

    format_version: Literal[1]
    files: dict[str, _ListedFile]


def needed_files(listing: Collection[str], weights: bool, folder: Path | None = None) -> list[str]:
    """The files to fetch, out of a repository's. An index in `folder` names the shards."""
    root = [file for file in listing if "/" not in file]
    small = SMALL_FILES if "tokenizer.json" in root else SMALL_FILES + OTHER_TOKENIZER_FILES
    files = [file for file in root if any(fnmatch(file, pattern) for pattern in small)]
    files += [file for file in listing if fnmatch(file, "additional_chat_templates/*.jinja")]
    has_stages = "modules.json" in root
    for pattern in PIPELINE_FILES if has_stages else ():
        files += [file for file in listing if fnmatch(file, pattern)]
    if not weights:
        return files
    stages: dict[str, str] = {}
    for pattern in STAGE_WEIGHTS if has_stages else ():
        stages = {f.partition("/")[0]: f for f in listing if fnmatch(f, pattern)} | stages
    files += stages.values()
    index = index_of(listing)
    shards = _named_shards(folder / index) if index and folder else []
    for pattern in WEIGHT_FILES:
        shards = shards or [file for file in root if fnmatch(file, pattern)]
    return [*files, *shards, index] if index else [*files, *shards]


def gguf_files(listing: Collection[str], weights: bool, tag: str | None, where: str) -> list[str]:
    """The chosen GGUF model's files. With no tag there are none, if other files will do."""
    others = WEIGHT_FILES if weights else (*WEIGHT_FILES, "tokenizer.json", *OTHER_TOKENIZER_FILES)
    has_others = any(fnmatch(f, pattern) for f in listing if "/" not in f for pattern in others)
    if tag is None and (has_others or not gguf_models(listing)):
        return []
    return choose_gguf(listing, tag, where)


def index_of(listing: Collection[str]) -> str | None:
    """The index that the loader will follow, if it will follow one."""
    for usual in INDEXED:
        if usual in listing:
            return None
        if (index := f"{usual}.index.json") in listing:
            return index
        if any(fnmatch(file, "*.safetensors") for file in listing if "/" not in file):
            return None
    return None


def _named_shards(index: Path) -> list[str]:
    try:
        names = read_json(index).get("weight_map")
    except StartError:  # It is not fetched yet, or the loader will say what is wrong with it.
        return []
    return sorted(set(map(str, names.values()))) if isinstance(names, dict) else []


def default_cache() -> str:
    """The client's HF_HUB_CACHE."""
    user = os.getenv("XDG_CACHE_HOME", "~/.cache")
    home = os.getenv("HF_HOME", str(Path(user, "huggingface")))
    legacy = os.getenv("HUGGINGFACE_HUB_CACHE", str(Path(home, "hub")))
    return os.path.expandvars(os.path.expanduser(os.getenv("HF_HUB_CACHE", legacy)))  # noqa: PTH111


class Snapshots:
    """One repository's folder in the hub client's cache, and one revision of it.

    This reads the cache by itself, as importing the client takes longer than loading a small model.
    """

    def __init__(
        self, name: str, revision: str | None, cache: str | None, tag: str | None = None
    ) -> None:
        """`tag` chooses among GGUF files."""
        self.name, self.revision, self.tag = name, revision or "main", tag
        self.cache = Path(cache or default_cache()).expanduser().resolve()
        self._root = self.cache / "--".join(["models", *name.split("/")])
        # Moving the revision's ref instead would leave other programs no model while offline.
        self._outdated = self._root / ".ferrule" / f"v1-outdated-{quote(self.revision, safe='')}"

    @property
    def can_move(self) -> bool:
        return not COMMIT.fullmatch(self.revision)

    def folder(self, commit: str) -> Path:
        return self._root / "snapshots" / commit

    def headers(self, commit: str) -> Path:
        """Where the headers of GGUF files are kept, for all that needs no weights."""
        return self._root / ".ferrule" / "v1-headers" / commit

    def model(self, commit: str, weights: bool) -> Path:
        """The folder of a snapshot that lacks nothing, or the first file of its GGUF model."""
        if not (files := self._gguf_files(commit, weights)):
            return self.folder(commit)
        is_whole = not absent(self.folder(commit), files, self.sizes(commit))
        return (self.folder(commit) if is_whole else self.headers(commit)) / files[0]

    def last_seen(self) -> str:
        """The commit that the revision stood for when it was last downloaded, or else itself."""
        try:
            return read_text(self._root / "refs" / self.revision).strip()
        except StartError:
            return self.revision

    def remember(self, commit: str) -> None:
        if commit not in (self.revision, self.last_seen()):
            with suppress(StartError):  # The cache may be read-only.
                write_whole(self._root / "refs" / self.revision, commit.encode())

    def mark_outdated(self, commit: str) -> bool:
        """Notes that the hub has moved the revision on from this commit. False if we cannot."""
        try:
            write_whole(self._outdated, commit.encode())
        except StartError:
            return False
        return True

    def mark_current(self) -> None:
        with suppress(OSError):
            self._outdated.unlink()

    def current(self, weights: bool) -> str | None:
        """The revision's commit, if its snapshot is whole and no newer one is known."""
        commit = self.last_seen()
        with suppress(StartError):
            if read_text(self._outdated) == commit:
                return None
        is_there = self.folder(commit).is_dir() or self.headers(commit).is_dir()
        return commit if is_there and not self.lacks(commit, weights) else None

    def newest_whole(self, weights: bool) -> str | None:
        commits = [last := self.last_seen()]
        # Any program that fetches one file moves the branch to a snapshot with only that file.
        # The cache does not say whose the older ones are, so only the default branch takes them.
        if self.revision == "main" and last != self.revision:
            with suppress(OSError, StartError):
                refs = (path for path in (self._root / "refs").rglob("*") if path.is_file())
                named = {read_text(path).strip() for path in refs}
                older = [p for p in (self._root / "snapshots").iterdir() if p.name not in named]
                older.sort(key=lambda path: path.stat().st_mtime_ns, reverse=True)
                commits += [path.name for path in older]
        return next((c for c in commits if not self.lacks(c, weights)), None)

    def sizes(self, commit: str) -> dict[str, int]:
        """Every file of the commit, by the client's record. Empty if it has kept none."""
        try:
            record = (self._root / "trees" / f"{commit}.json").read_bytes()
            listing = msgspec.json.decode(record, type=_Listing)
        except (OSError, ValueError):
            return {}
        return {path: file.size for path, file in listing.files.items()}

    def lacks(self, commit: str, weights: bool) -> list[str]:
        """The files that the snapshot needs and does not hold, or may need, for all we know."""
        folder, sizes = self.folder(commit), self.sizes(commit)
        try:
            files = self._gguf_files(commit, weights)
        except StartError:
            return [f"one GGUF model for {self.tag or 'a name with no tag'}"]
        if files:
            missing = absent(folder, files, sizes)
            return absent(self.headers(commit), files, {}) if missing and not weights else missing
        files = needed_files(sizes or self._likely_listing(commit, weights), weights, folder)
        return absent(folder, files, sizes)

    def _gguf_files(self, commit: str, weights: bool) -> list[str]:
        folders = self.folder(commit), self.headers(commit)
        listing = self.sizes(commit) or [name for folder in folders for name in held_files(folder)]
        return gguf_files(listing, weights, self.tag, self.name)

    def _likely_listing(self, commit: str, weights: bool) -> set[str]:
        """Downloads of single files record no listing, but only which files the hub denied."""
        folder, usual = self.folder(commit), {"tokenizer_config.json", "chat_template.jinja"}
        held = {path.name for path in folder.glob("*")}
        with suppress(StartError):
            if read_json(folder / "tokenizer_config.json").get("chat_template"):
                usual.remove("chat_template.jinja")
        if not held.intersection(OTHER_TOKENIZER_FILES):
            usual.add("tokenizer.json")
        if weights:
            usual |= {"config.json", "generation_config.json"}
        with suppress(StartError):  # Without its modules.json, an embedder would pool wrongly.
            if plain_pipeline(read_json(folder / "config.json")).task == "embed":
                usual = usual - {"generation_config.json", "chat_template.jinja"} | {"modules.json"}
        usual -= {path.name for path in (self._root / ".no_exist" / commit).glob("*")}
        if weights and needed_files(held, True) == needed_files(held, False):
            usual.add(INDEXED[0])
        return held | usual


def held_files(folder: Path) -> list[str]:
    """Its own, and GGUF files one folder down, where each quantization's splits are often kept."""
    try:
        paths = [*folder.glob("*"), *folder.glob("*/*.gguf")]
    except OSError:  # Whoever reads it will say so.
        return []
    return [path.relative_to(folder).as_posix() for path in paths]


def absent(folder: Path, files: Collection[str], sizes: Mapping[str, int]) -> list[str]:
    """Those of the files that are missing, or not of their recorded size."""

    def is_whole(file: str) -> bool:
        try:
            size = (folder / file).stat().st_size
        except PermissionError:  # Whoever reads it will say so.
            return True
        except (OSError, ValueError):
            return False
        return size == sizes.get(file, size)

    return [file for file in files if not is_whole(file)]
