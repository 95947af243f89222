"""A new dialect is one class: it runs with no HTTP, and keeps its own names and errors."""

import httpx
import pytest
from msgspec import Struct

from ferrule.api.table import AuthenticatedApp, Endpoint
from ferrule.config.settings import Settings
from ferrule.dialects.base import Dialect
from ferrule.dialects.generation import Generation
from ferrule.dialects.openai.completions import Completions
from ferrule.engine.input.generate_input import GenerateInput
from ferrule.engine.input.json_body import convert_body
from ferrule.engine.input.processor import InputProcessor
from ferrule.engine.input.sampling_options import SamplingOptions
from ferrule.engine.output.events import Text
from ferrule.utils.errors import BadRequest
from tests.support.service import running


class PlainBody(Struct):
    question: str
    budget: int
    model: str | None = None
    stream: bool = False


class Plain(Dialect):
    BODY = PlainBody

    def parse(self):
        sampling = SamplingOptions(max_tokens=self.body.budget, temperature=0)
        names = {"prompt": "question", "max_tokens": "budget"}
        fields = {"sampling": sampling, "constraints": [], "field_names": names}
        return [GenerateInput(prompt=self.body.question, request_id="plain", **fields)]

    def render(self, deltas):
        return "".join(self.render_chunks(deltas[0]))

    def render_chunks(self, delta):
        return [event.text for event in delta.events if isinstance(event, Text)]

    @staticmethod
    def error_body(status, message, field=None, code=None):
        return b"plain %d" % status


async def test_a_dialect_runs_with_no_http_and_errors_use_its_names(tiny_llama):
    async def answer(dialect, **body):
        generation = Generation(dialect(convert_body(body, dialect.BODY), InputProcessor(service)))
        generation.prepare()
        with generation.submit() as stream:
            return await generation.collect(stream)

    async with running(tiny_llama) as service:
        expected = await answer(Completions, prompt="Hi", max_tokens=5, temperature=0)
        assert await answer(Plain, question="Hi", budget=5) == expected["choices"][0]["text"] != ""
        for question, budget, field in (("", 1, "question"), ("Hi", 10**9, "budget")):
            with pytest.raises(BadRequest) as caught:
                await answer(Plain, question=question, budget=budget)
            assert caught.value.field == field


async def test_a_refusal_before_the_handler_has_the_route_s_error_shape():
    endpoint = Endpoint("user", "POST", "/plain", lambda _: None, error_body=Plain.error_body)
    app = AuthenticatedApp([endpoint], Settings(model_path="m", api_key="key"), "127.0.0.1")
    transport, key = httpx.ASGITransport(app), {"authorization": "Bearer key"}
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
        assert (await http.post("/plain")).text == "plain 401"
        assert (await http.get("/plain", headers=key)).text == "plain 405"
        assert (await http.get("/other", headers=key)).json()["error"]["code"] == 404
