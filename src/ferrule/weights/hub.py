"""Turns a model's name or path into a local folder, downloading only what serving reads."""

import glob
import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ferrule.config.flags import quoted
from ferrule.config.settings import Settings
from ferrule.utils.errors import StartError
from ferrule.utils.files import write_whole
from ferrule.weights.gguf.model import claims_gguf, split_paths
from ferrule.weights.gguf.remote import fetch_header
from ferrule.weights.snapshots import (
    Snapshots,
    absent,
    gguf_files,
    held_files,
    index_of,
    needed_files,
)

logger = logging.getLogger("ferrule")
T = TypeVar("T")

HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
LONGEST_NAME = 200  # beyond the hub's own limit, and within a file system's
BUSY_STATUSES = (429, 500, 502, 503, 504)
RETRY_PAUSES_S = (1.0, 2.0, 4.0, 8.0)
LONGEST_PAUSE_S = 300.0  # the hub's rate limits are by five minutes


class _HubFailure(Exception):
    """The client raised an error, which is this one's cause."""


def local_folder(name: str) -> Path | None:
    # Unlike Path's methods, these never raise: not for an unknown ~user, nor a locked folder.
    path = os.path.expanduser(name)  # noqa: PTH111
    return Path(path).absolute() if os.path.isdir(path) else None  # noqa: PTH112


def local_model(name: str, weights: bool) -> Path | None:
    """The folder, or the first file of the GGUF model, that a name means on this machine."""
    if claims_gguf(path := os.path.expanduser(name)):  # noqa: PTH111
        return split_paths(Path(path).absolute())[0]
    name, tag = (name, None) if local_folder(name) else _without_tag(name)
    if not (folder := local_folder(name)):
        return None
    files = gguf_files(held_files(folder), weights, tag, name)
    return split_paths(folder / files[0])[0] if files else folder


def find_model(
    name: str,
    revision: str | None = None,
    download_dir: str | None = None,
    weights: bool = True,
    check: Callable[[Path], object] | None = None,
    unasked: list[Snapshots] | None = None,
) -> Path:
    """The folder `name`, or else a whole snapshot of the hub repository of that name.

    For a GGUF model, which NAME:TAG may choose, the path of its first file stands for the folder.
    Its header alone then stands for all the files but the weights.
    If weights must be downloaded, `check` first sees the folder with all the other files.
    Given `unasked`, a model that is whole in the cache is taken without asking the hub, and is
    added to that list if the hub may have a newer commit.
    """
    if folder := local_model(name, weights):
        return folder
    if os.path.isfile(os.path.expanduser(name)):  # noqa: PTH111, PTH113
        raise StartError(f"{name} is a file; give the folder that holds the model's config.json.")
    name, tag = _without_tag(name)
    if name.lower().endswith(".gguf") and not ("/" in name and HUB_NAME.fullmatch(name)):
        raise StartError(f"There is no file {name!r}. For one on the hub, say OWNER/MODEL:TAG.")
    if not HUB_NAME.fullmatch(name):
        raise StartError(f"There is no folder {name!r}, and that is not a hub name (owner/model).")
    if len(name) > LONGEST_NAME or "--" in name:  # The cache's folders have that for a slash.
        raise StartError(f"{quoted(name)} is neither a folder nor a model's name on the hub.")
    cached = None
    try:
        with _client_errors():
            snapshots = Snapshots(name, revision, download_dir, tag)
            if unasked is not None and (commit := snapshots.current(weights)):
                unasked += [snapshots] if snapshots.can_move else []
                logger.info("%s is at commit %s in the cache.", name, commit)
                return snapshots.model(commit, weights)
            cached = snapshots.newest_whole(weights)
        return _download(snapshots, weights, check, patient=not cached)
    except _HubFailure as failure:
        error = failure.__cause__
        assert isinstance(error, Exception)
    if not cached:
        raise StartError(_explain(name, revision, download_dir, tag, weights, error))
    message = "Using commit %s of %s, the newest that is whole in the cache (%s)."
    logger.warning(message, cached, name, reason_of(error))
    return snapshots.model(cached, weights)


def find_tokenizer(
    settings: Settings, model_folder: Path, unasked: list[Snapshots] | None = None
) -> Path:
    if settings.tokenizer_path in (None, settings.model_path):
        return model_folder
    return find_model(settings.tokenizer_path, None, settings.download_dir, False, None, unasked)


def retrying(call: Callable[[], T], patient: bool = True) -> T:
    """Repeats a call while the hub says that it is busy: once only, unless `patient`."""
    for pause_s in RETRY_PAUSES_S if patient else RETRY_PAUSES_S[:1]:
        try:
            return call()
        except Exception as error:
            response = _response(error)
            if response is None or response.status_code not in BUSY_STATUSES:
                raise
            if patient:
                pause_s = min(max(pause_s, _asked_pause_s(response)), LONGEST_PAUSE_S)
            logger.info("Trying again in %g s, as %s.", pause_s, reason_of(error))
            time.sleep(pause_s)
    return call()


def reason_of(error: Exception) -> str:
    """The hub's own words, or else the client's first line, to go inside a sentence."""
    *_, first = _causes(error)
    if (response := _response(error)) is None:
        return (str(first) or type(first).__name__).splitlines()[0].rstrip(".")
    said = (getattr(cause, "server_message", None) for cause in _causes(error))
    words = " ".join(next(filter(None, said), response.reason_phrase).split())
    return f"the hub answered {response.status_code}: {repr(words)[1:-1]:.300}".rstrip(".")


def _download(
    snapshots: Snapshots, weights: bool, check: Callable[[Path], object] | None, patient: bool
) -> Path:
    # Importing the client takes longer than loading a small model.
    from huggingface_hub import HfApi

    name, revision, timeout_s = snapshots.name, snapshots.revision, 30 if patient else 5
    with _client_errors():
        info = retrying(
            lambda: HfApi().model_info(name, revision=revision, timeout=timeout_s), patient
        )
    commit, listing = str(info.sha), [file.rfilename for file in info.siblings or ()]
    if files := gguf_files(listing, weights, snapshots.tag, name):
        folder = _download_gguf(snapshots, commit, listing, files, weights, check)
    else:
        folder = _download_folder(snapshots, commit, listing, weights, check)
    # An offline start follows the revision, so that must not leave weights for a snapshot of none.
    if weights or snapshots.lacks(snapshots.last_seen(), True):
        snapshots.remember(commit)
        snapshots.mark_current()
    if weights:
        logger.info("%s is at commit %s.", name, commit)
    return folder


def _download_gguf(
    snapshots: Snapshots,
    commit: str,
    listing: list[str],
    files: list[str],
    weights: bool,
    check: Callable[[Path], object] | None,
) -> Path:
    name, folder, headers = snapshots.name, snapshots.folder(commit), snapshots.headers(commit)
    if unlisted := set(files) - set(listing):
        raise StartError(f"{name} lacks the split {quoted(min(unlisted))}; try another --revision.")
    if not absent(folder, files, snapshots.sizes(commit)):
        return folder / files[0]
    for file in absent(headers, files, {}):
        with _client_errors():
            header = retrying(partial(fetch_header, name, commit, file))
        write_whole(headers / file, header)
    if not weights:
        return headers / files[0]
    if check:
        check(headers / files[0])
    _fetch(snapshots, commit, files)
    return folder / files[0]


def _download_folder(
    snapshots: Snapshots,
    commit: str,
    listing: list[str],
    weights: bool,
    check: Callable[[Path], object] | None,
) -> Path:
    name, folder, small = snapshots.name, snapshots.folder(commit), needed_files(listing, False)
    if not small:
        raise StartError(f"{name} holds no config.json or tokenizer, so it is not a model.")
    index = index_of(listing) if weights else None
    _fetch(snapshots, commit, [*small, index] if index else small)
    files = needed_files(listing, weights, folder)
    if unlisted := set(files) - set(listing):
        raise StartError(
            f"{index} of {name} lists {quoted(min(unlisted))}, which that repository does not "
            "hold; try another --revision."
        )
    if check and absent(folder, files, snapshots.sizes(commit)):
        check(folder)
    _fetch(snapshots, commit, files)
    return folder


def _fetch(snapshots: Snapshots, commit: str, files: Sequence[str]) -> None:
    """Asks for a commit and not for a branch, which may move between two calls."""
    from huggingface_hub import hf_hub_download, snapshot_download

    name, folder = snapshots.name, snapshots.folder(commit)
    where: dict[str, Any] = {"revision": commit, "cache_dir": snapshots.cache}

    def fetch() -> None:
        if not snapshots.sizes(commit) or absent(folder, files, {}):
            snapshot_download(name, allow_patterns=list(map(glob.escape, files)), **where)
        # That call takes a cut file for whole, and returns quietly if it cannot list the commit.
        for file in absent(folder, files, snapshots.sizes(commit)):
            hf_hub_download(name, file, force_download=True, **where)

    with _client_errors():
        retrying(fetch)


def _without_tag(name: str) -> tuple[str, str | None]:
    base, _, tag = name.rpartition(":")
    is_tag = base and not tag.startswith("/") and (HUB_NAME.fullmatch(base) or local_folder(base))
    return (base, tag) if is_tag and tag else (name, None)


@contextmanager
def _client_errors() -> Iterator[None]:
    try:
        yield
    except StartError:
        raise
    except Exception as error:  # The client's errors share no base, and vary with its version.
        raise _HubFailure from error


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The client wraps most answers of the hub in advice to check the connection."""
    while error:
        yield error
        error = error.__cause__


def _response(error: Exception) -> Any:
    responses = (getattr(cause, "response", None) for cause in _causes(error))
    return next((response for response in responses if response is not None), None)


def _asked_pause_s(response: Any) -> int:
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    limit = parse_ratelimit_headers(response.headers)
    if limit and not limit.remaining:
        return limit.reset_in_seconds
    after = response.headers.get("Retry-After", "")
    return int(after) if after.isdecimal() else 0


def _explain(
    name: str,
    revision: str | None,
    cache: str | None,
    tag: str | None,
    weights: bool,
    error: Exception,
) -> str:
    from huggingface_hub import errors

    status, reason = getattr(_response(error), "status_code", None), reason_of(error)
    if any(isinstance(cause, errors.GatedRepoError) for cause in _causes(error)):
        return (
            f"{name} is gated ({reason}): ask for access at https://huggingface.co/{name}, "
            "then run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"--revision: {name} has no branch, tag or commit {revision!r}."
    unknown = isinstance(error, errors.HFValidationError | errors.RepositoryNotFoundError)
    if unknown or (status in (401, 404) and not isinstance(error, errors.EntryNotFoundError)):
        return (
            f"{name} is neither a folder nor a model that the hub will give you"
            f"{f' ({reason})' if status else ''}: "
            "check the spelling, or set HF_TOKEN if it is private."
        )
    if status:
        advice = "try again later" if status in BUSY_STATUSES else "check HF_TOKEN and its account"
        return f"{name} cannot be downloaded ({reason}); {advice}."
    if isinstance(error, OSError) and error.filename:
        return f"Cannot save {name} to {error.filename}: {error.strerror}; see --download-dir."
    snapshots = Snapshots(name, revision, cache, tag)
    if local_folder(str(folder := snapshots.folder(commit := snapshots.last_seen()))):
        return (
            f"{name} lacks {', '.join(snapshots.lacks(commit, weights)[:3])} in the cache, and "
            f"cannot be downloaded ({reason}). Start once while the hub can be reached; or, if "
            f"the model has no such file, give {folder} as its path."
        )
    return f"{name} is not a folder or in the cache, and cannot be downloaded ({reason})."
