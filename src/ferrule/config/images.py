"""Checks the flags that say which pictures a server takes."""

import json
import re
from ipaddress import ip_address
from pathlib import Path

from ferrule.config.flags import quoted
from ferrule.config.settings import Settings
from ferrule.utils.errors import StartError

DEFAULT_MAX_IMAGES = 100

_DOMAIN = re.compile(r"\*|(\*\.)?[\w-]+(\.[\w-]+)*\.?", re.ASCII)


def max_images(limits: str) -> int:
    """From the value of --limit-mm-data-per-request."""
    by_kind = json.loads(limits)
    most = by_kind.get("image", DEFAULT_MAX_IMAGES)
    if by_kind.keys() - {"image", "video", "audio"} or type(most) is not int or most < 0:
        raise StartError(
            '--limit-mm-data-per-request takes an object such as {"image": 4}, '
            f"not {quoted(limits)}."
        )
    return most


def check_image_settings(settings: Settings) -> None:
    max_images(settings.limit_mm_data_per_request)
    for domain in settings.allowed_media_domains:
        if not (_DOMAIN.fullmatch(domain) or _is_address(domain)):
            raise StartError(
                "--allowed-media-domains takes names such as example.com or *.example.com, in "
                f"ASCII and with no scheme, port or path, not {quoted(domain)}."
            )
    for folder in settings.allowed_local_media_path:
        if not Path(folder).is_dir():
            raise StartError(f"--allowed-local-media-path {quoted(folder)} is not a folder.")


def _is_address(text: str) -> bool:
    try:
        return bool(ip_address(text.strip("[]")))
    except ValueError:
        return False
