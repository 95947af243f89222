"""One request's logit_bias named a token one past the vocabulary, and all eight ranks died."""

from tests.support.server import Server, events

ROUTE = "/v1/chat/completions"
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "ignore_eos": True}
CHAT |= {"max_tokens": 100, "stream": True}


def text(chunks):
    return "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)


def test_it_is_a_400_and_a_bystander_streams_on(deepseek):
    with Server(deepseek, "--tp", 8, "--trust-remote-code") as server:
        expected = text(server.post(ROUTE, **CHAT))
        with server.http.stream("POST", ROUTE, json=CHAT) as bystander:
            lines = bystander.iter_lines()
            first = next(lines)
            refusal = server.http.post(ROUTE, json=CHAT | {"logit_bias": {"129280": -100}})
            last = server.post(ROUTE, **CHAT | {"logit_bias": {"129279": -100}, "max_tokens": 4})

            assert text(events([first, *lines])) == expected
        assert (refusal.status_code, refusal.json()["param"]) == (400, "logit_bias")
        assert "from 0 to 129279" in refusal.json()["message"]
        assert expected.startswith(text(last))
        assert server.metric("num_worker_restarts_total") == 0
