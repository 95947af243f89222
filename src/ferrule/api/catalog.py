"""The models that one port serves, by the names that requests give."""

import time

from ferrule.engine.input.call import Json
from ferrule.engine.input.parser import Parser
from ferrule.engine.service import Service
from ferrule.utils.errors import NoSuchModel


class Catalog:
    def __init__(self, services: list[Service]) -> None:
        self.services = services
        self.parsers = {parser.model_name: parser for parser in map(Parser, services)}
        self._created = int(time.time())

    def find(self, name: str | None, exactly: bool = False) -> Parser:
        """No name means the first model. A server of one model answers to any, as SGLang does."""
        if name and ":" in name and name not in self.parsers:
            raise NoSuchModel(
                f"{name!r:.80} names an adapter after its colon, and this server has none. "
                f"Use {' or '.join(map(repr, self.parsers))}."
            )
        if not name or (len(self.parsers) == 1 and not exactly):
            return next(iter(self.parsers.values()))
        if name not in self.parsers:
            served = ", ".join(map(repr, self.parsers))
            raise NoSuchModel(f"There is no model {name!r:.80}. This server has {served}.")
        return self.parsers[name]

    def card(self, parser: Parser) -> Json:
        return {
            "id": parser.model_name,
            "object": "model",
            "created": self._created,
            "owned_by": "ferrule",
            "root": parser.model_name,
            "parent": None,
            "max_model_len": parser.service.plan.context_length,
        }
