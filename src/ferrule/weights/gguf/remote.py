"""Reads the header of a GGUF file on the hub, by range, without the weights behind it."""

from ferrule.weights.gguf.header import parse_header

RANGE_NOT_SATISFIABLE, PARTIAL_CONTENT = 416, 206


def fetch_header(repository: str, commit: str, file: str) -> bytes:
    """Raises StartError for a bad header, and the client's errors for the rest."""
    from huggingface_hub import constants, get_session, hf_hub_url
    from huggingface_hub.utils import (  # type: ignore[attr-defined]
        build_hf_headers,
        hf_raise_for_status,
    )

    url, received = hf_hub_url(repository, file, revision=commit), bytearray()

    def read(begin: int, count: int) -> bytes:
        wanted = {"Range": f"bytes={begin}-{begin + count - 1}", "Accept-Encoding": "identity"}
        with get_session().stream(
            "GET",
            url,
            headers=build_hf_headers() | wanted,
            follow_redirects=True,
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
        ) as response:
            if response.status_code == RANGE_NOT_SATISFIABLE:
                return b""
            hf_raise_for_status(response)
            # A mirror may ignore the range, and send the file from its start.
            del received[begin if response.status_code == PARTIAL_CONTENT else 0 :]
            for chunk in response.iter_bytes():
                received.extend(chunk)
                if len(received) >= begin + count:
                    break
        return bytes(received[begin : begin + count])

    size = parse_header(f"{file} of {repository}", read).size
    return bytes(received[:size])
