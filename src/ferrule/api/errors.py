"""Error bodies that both families of client can read: OpenAI's nested object, SGLang's flat one."""

import logging
from collections.abc import Mapping
from http import HTTPStatus

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from ferrule.utils.errors import BadRequest, FerruleError, NoSuchModel, Overloaded, Unavailable

log = logging.getLogger("ferrule")

_STATUS: dict[type[Exception], int] = {
    BadRequest: 400,
    NoSuchModel: 404,
    Overloaded: 429,
    Unavailable: 503,
}
_OPENAI_TYPE = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "5"},
}


class ErrorDetail(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: int | str


class ErrorBody(ErrorDetail):
    error: ErrorDetail
    object: str


def error_body(
    status: int, message: str, field: str | None = None, code: str | None = None
) -> bytes:
    message = message.encode(errors="backslashreplace").decode()  # it may quote a client's text
    flat_type = HTTPStatus(status).phrase.title().replace(" ", "").removesuffix("Error") + "Error"
    nested_type = _OPENAI_TYPE.get(
        status, "server_error" if status >= 500 else "invalid_request_error"
    )
    nested = ErrorDetail(message, nested_type, field, code or status)
    return msgspec.json.encode(ErrorBody(message, flat_type, field, status, nested, "error"))


def error_response(
    status: int,
    message: str,
    field: str | None = None,
    code: str | None = None,
    headers: Mapping[str, str] | None = None,
) -> Response:
    body = error_body(status, message, field, code)
    return Response(body, status, headers or _HEADERS.get(status), "application/json")


def describe(error: Exception) -> tuple[int, str, str | None]:
    """The status, message and field for an error. A bug of ours is logged here, not shown."""
    if isinstance(error, FerruleError):
        return _STATUS.get(type(error), 500), str(error), getattr(error, "field", None)
    log.error("A request failed.", exc_info=error)
    return 500, "The server failed on this request. Its log has the cause.", None


async def handle_error(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        code = "model_not_found" if isinstance(error, NoSuchModel) else None
        return error_response(*describe(error), code)
    path = f"{request.scope['path']!r:.80}"
    message = {
        404: f"There is no route {path}. /openapi.json lists the routes.",
        405: f"{path} does not take {request.method}.",
    }.get(error.status_code, error.detail)
    return error_response(error.status_code, message, headers=error.headers)
