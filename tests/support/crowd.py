"""Many clients at once, each on a connection of its own."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from ferrule.utils.system import raise_open_file_limit
from tests.support.server import wait_until


def crowd(port, bodies, host="127.0.0.1"):
    """Posts each body to /generate, and gives the replies, which must all be 200s."""

    async def client(body):
        reader, writer = await asyncio.open_connection(host, port)
        data = json.dumps(body).encode()
        head = f"POST /generate HTTP/1.0\r\nHost: {host}\r\nContent-Length: {len(data)}\r\n"
        writer.write(f"{head}Content-Type: application/json\r\n\r\n".encode() + data)
        head, _, reply = (await reader.read()).partition(b"\r\n\r\n")
        writer.close()
        assert head.split()[1] == b"200", (head, reply)
        # A long reply comes in chunks, each after a line with its size. JSON holds no line end.
        return json.loads(b"".join(reply.split(b"\r\n")[1::2]) if b"chunked" in head else reply)

    async def everyone():
        return await asyncio.gather(*map(client, bodies))

    raise_open_file_limit()
    return asyncio.run(everyone())


def all_at_once(server, port, bodies):
    """As `crowd`, but the server computes nothing until all have come, as a slower model would."""
    worker = server.worker
    worker.suspend()
    with ThreadPoolExecutor() as pool:
        replies = pool.submit(crowd, port, bodies)
        try:
            loads = partial(server.http.get, "/get_load")
            wait_until(
                lambda: sum(dp_rank["num_reqs"] for dp_rank in loads().json()) == len(bodies)
            )
        finally:
            worker.resume()
        return replies.result()


def seeded(prompt, seed, tokens=8, **fields):
    """A body whose answer depends on all of its prompt, to the bit."""
    sampling = {"max_new_tokens": tokens, "sampling_seed": seed, "ignore_eos": True}
    key = "text" if isinstance(prompt, str) else "input_ids"
    sampling["temperature"] = seed % 2
    return {key: prompt, "sampling_params": sampling, "return_logprob": True} | fields


def outputs(replies):
    return exactly([reply["meta_info"]["output_token_logprobs"] for reply in replies])


def exactly(value):
    """With logprobs as the fp32 values that they are. The router's JSON changes a 17th digit."""
    return json.loads(json.dumps(value), parse_float=lambda text: float(np.float32(text)))
