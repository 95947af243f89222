"""The routes that read and delete a stored response."""

from starlette.requests import Request
from starlette.responses import Response

from ferrule.api.auth import TENANT
from ferrule.api.errors import ErrorResponse
from ferrule.api.replies import json_response
from ferrule.api.table import JSON, Endpoint
from ferrule.dialects.responses.dialect import Responses
from ferrule.dialects.responses.store import ResponseStore, not_stored
from ferrule.utils.errors import BadRequest


def stored_response_endpoints(store: ResponseStore) -> list[Endpoint]:
    async def retrieve(request: Request) -> Response:
        """Give a stored response again."""
        if request.query_params.get("stream", "false").lower() != "false":
            raise BadRequest("A stored response cannot be streamed. Leave this out.", "stream")
        response_id = request.path_params["id"]
        if stored := store.get(request.scope[TENANT] or "", response_id):
            return Response(stored.response, media_type=JSON)
        return ErrorResponse(404, not_stored(response_id))

    async def delete(request: Request) -> Response:
        """Forget a stored response."""
        response_id = request.path_params["id"]
        if store.delete(request.scope[TENANT] or "", response_id):
            return json_response({"id": response_id, "object": "response", "deleted": True})
        return ErrorResponse(404, not_stored(response_id))

    return [
        Endpoint("user", method, "/v1/responses/{id}", handler, error_body=Responses.error_body)
        for method, handler in (("GET", retrieve), ("DELETE", delete))
    ]
