"""`ferrule route`: starts sglang-router in front of some servers."""

import json
import os
import sys
from collections.abc import Sequence
from http.client import HTTPException
from importlib.util import find_spec
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, Request, build_opener

from ferrule.cli.command import CommandParser
from ferrule.core.errors import StartError
from ferrule.core.flags import quoted


def run(arguments: Sequence[str]) -> None:
    command = router_arguments(arguments)
    if not find_spec("sglang_router"):
        raise StartError(
            "This needs sglang-router: run pip install '.[router]' in Ferrule's checkout."
        )
    os.execv(sys.executable, [sys.executable, "-m", "sglang_router.launch_router", *command])


def router_arguments(arguments: Sequence[str]) -> list[str]:
    parser = CommandParser(
        "route",
        "Start sglang-router in front of servers that are running. It asks each "
        "whether it prefills, decodes or does both. Flags after the URLs go to the router.",
        "URL...",
        allow_abbrev=False,
    )
    parser.add_argument("URL", nargs="+", help="A server, such as http://127.0.0.1:30001.")
    parser.add_argument("--host", default="127.0.0.1", help="The address to listen on.")
    parser.add_argument("--api-key", help="The servers' key, if they have one.")
    own, rest = parser.parse_known_args(arguments)
    urls = [(url if "://" in url else f"http://{url}").rstrip("/") for url in own.URL]
    roles = {url: _role(url, own.api_key) for url in urls}
    flags = ["--host", own.host, "--prometheus-host", own.host]
    flags += ["--api-key", own.api_key] if own.api_key else []
    modes = {mode for mode, _ in roles.values()}
    if modes == {"null"}:
        return ["--worker-urls", *roles, *flags, *rest]
    if modes != {"prefill", "decode"}:
        found = ", ".join(f"{url} is {mode}" for url, (mode, _) in roles.items())
        raise StartError(
            f"By --disaggregation-mode, {found}; name both prefill and decode servers, or neither."
        )
    for url, (mode, port) in roles.items():
        flags += ["--prefill", url, str(port)] if mode == "prefill" else ["--decode", url]
    return ["--pd-disaggregation", *flags, *rest]


def _role(url: str, key: str | None) -> tuple[str, int]:
    """Its mode and its bootstrap port."""
    try:
        if urlsplit(url).scheme not in ("http", "https"):
            raise ValueError("it is not an HTTP address")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        request = Request(f"{url}/server_info", headers=headers)
        with build_opener(ProxyHandler({})).open(request, timeout=600) as reply:
            info = json.load(reply)
        return str(info["disaggregation_mode"]), int(info["disaggregation_bootstrap_port"])
    except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
        advice = "start it first"
        if isinstance(error, HTTPError):
            error.close()
            advice = "give its --api-key" if error.code == 401 else "check the address"
        raise StartError(f"Cannot ask {quoted(url)} what it is ({error}); {advice}.") from None
