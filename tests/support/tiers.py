"""Starts a server with a tiered cache, and makes it fall back on its files."""

from tests.support.server import wait_until

FILES = "--enable-hierarchical-cache --hicache-storage-backend file"


def in_folder(folder):
    return [*FILES.split(), "--hicache-storage-dir", folder]


def wait_until_saved(server):
    server.wait_until_idle()
    wait_until(lambda: not server.metric("hicache_pending_offloads"))


def keep_only_files(server):
    wait_until_saved(server)
    server.http.post("/flush_cache?timeout=60").raise_for_status()


def sources(reply):
    """The cached tokens from the device, host memory and files."""
    details = reply["meta_info"]["cached_tokens_details"] or {}
    found = tuple(details.get(tier, 0) for tier in ("device", "host", "storage"))
    assert sum(found) == reply["meta_info"]["cached_tokens"]
    return found
