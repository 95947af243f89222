"""The soak's greedy clients. Each takes all that it can of one thing, again and again."""

import json
import socket
import time
from contextlib import ExitStack, suppress

AMBIGUOUS = 'root ::= s "~"\ns ::= s s | s s s | [a-z ]'
IDLE_CONNECTIONS, BURST = 300, 20


class Greedy:
    """They use bare sockets and parse no reply, so that they take little of the bystanders' CPU."""

    def __init__(self, server, key, done):
        self._address, self._key, self._done = (server.host, server.port), key, done
        self._context = server.http.get("/server_info").json()["context_length"]
        (self._tilde,) = server.post("/tokenize", prompt="~", add_special_tokens=False)["tokens"]
        self.kinds = [
            self.huge_prompts,
            self.overlong_text,
            self.many_choices,
            self.many_logprobs,
            self.slow_reader,
            self.slow_mask,
            self.slow_compilation,
            self.hang_ups,
            self.idle_connections,
        ]

    def huge_prompts(self, rng):
        prompts = [_tokens(rng, self._context - 8) for _ in range(BURST)]
        return self._call([_generate(prompt, 4) for prompt in prompts])

    def overlong_text(self, rng):
        return self._call([_generate("a b " * (self._context * 7), 1)])

    def many_choices(self, rng):
        return self._call([_generate(_tokens(rng, 200), 200, n=128)])

    def many_logprobs(self, rng):
        prompt = _tokens(rng, min(self._context - 8, 2000))
        body = {"prompt": prompt, "max_tokens": 1, "echo": True, "logprobs": 64}
        return self._call([body], route="/v1/completions")

    def slow_reader(self, rng):
        body = _generate(_tokens(rng, 8), min(self._context - 8, 1000), n=4)
        body |= {"stream": True, "return_logprob": True, "top_logprobs_num": 20}
        return self._call([body], patience_s=20, pause_s=0.5)

    def slow_mask(self, rng):
        tokens = min(self._context - 8, 1000)
        return self._call([_generate("a", tokens, ebnf=AMBIGUOUS, logit_bias={self._tilde: -100})])

    def slow_compilation(self, rng):
        regexes = ["[pq]?" * rng.randrange(14_000, 15_000) for _ in range(6)]
        return self._call([_generate("a", 4, regex=regex) for regex in regexes], patience_s=1)

    def hang_ups(self, rng):
        bodies = [_generate(_tokens(rng, 300), 300) | {"stream": True} for _ in range(BURST)]
        return self._call(bodies, patience_s=rng.uniform(0.05, 0.5))

    def idle_connections(self, rng):
        with ExitStack() as stack:
            for _ in range(IDLE_CONNECTIONS):
                stack.enter_context(socket.create_connection(self._address))
            self._done.wait(10)
        return ["closed"]

    def _call(self, bodies, route="/generate", patience_s=60, pause_s=0):
        """Sends all at once, and reads until the patience ends. Says how each went."""
        with ExitStack() as stack:
            connections = [stack.enter_context(self._send(route, body)) for body in bodies]
            deadline_s = time.monotonic() + patience_s
            return [self._read(connection, deadline_s, pause_s) for connection in connections]

    def _send(self, route, body):
        data = json.dumps(body).encode()
        head = (
            f"POST {route} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
            f"Authorization: Bearer {self._key}\r\nContent-Length: {len(data)}\r\n\r\n"
        )
        connection = socket.create_connection(self._address)
        connection.sendall(head.encode() + data)
        connection.settimeout(0.05)
        return connection

    def _read(self, connection, deadline_s, pause_s):
        start = b""
        while time.monotonic() < deadline_s and not self._done.wait(pause_s):
            with suppress(TimeoutError):
                if not (piece := connection.recv(1024 if pause_s else 1 << 20)):
                    break
                start = (start + piece[:12])[:12]
        else:
            start = start or b"HTTP/1.1 left"
        status = start.partition(b" ")[2].decode()
        return status if status in ("200", "400", "429", "left") else f"STATUS {status!r}"


def _tokens(rng, count):
    return rng.choices(range(9000), k=count)


def _generate(prompt, tokens, **sampling):
    sampling |= {"max_new_tokens": tokens, "ignore_eos": True}
    return {"text" if isinstance(prompt, str) else "input_ids": prompt, "sampling_params": sampling}
