"""The models that one port serves, by the names that requests give."""

import time

from starlette.requests import Request

from ferrule.engine.input.json_body import Json
from ferrule.engine.input.processor import InputProcessor
from ferrule.engine.service import Service
from ferrule.utils.errors import NoSuchModel


class Catalog:
    def __init__(self, services: list[Service]) -> None:
        self.services = services
        self.processors = {each.model_name: each for each in map(InputProcessor, services)}
        self._created = int(time.time())

    def find(self, name: str | None, exactly: bool = False) -> InputProcessor:
        """No name means the first model. A server of one model answers to any, as SGLang does."""
        if name and ":" in name and name not in self.processors:
            raise NoSuchModel(
                f"{name!r:.80} names an adapter after its colon, and this server has none. "
                f"Use {' or '.join(map(repr, self.processors))}."
            )
        if not name or (len(self.processors) == 1 and not exactly):
            return next(iter(self.processors.values()))
        if name not in self.processors:
            served = ", ".join(map(repr, self.processors))
            raise NoSuchModel(f"There is no model {name!r:.80}. This server has {served}.")
        return self.processors[name]

    def first_for(self, tasks: tuple[str, ...]) -> str | None:
        """The model for a request that names none."""
        able = (name for task in tasks for name, p in self.processors.items() if task in p.tasks)
        return next(able, None)

    def asked(self, request: Request) -> InputProcessor:
        """The model that `?model=` names."""
        return self.find(request.query_params.get("model"))

    def card(self, processor: InputProcessor) -> Json:
        return {
            "id": processor.model_name,
            "object": "model",
            "created": self._created,
            "owned_by": "ferrule",
            "root": processor.model_name,
            "parent": None,
            "max_model_len": processor.service.plan.context_length,
        }
