"""Reads a multipart form as it arrives, and writes its file straight to the disk."""

from typing import BinaryIO

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from ferrule.engine.limits import MAX_NAME_CHARACTERS
from ferrule.utils.errors import BadRequest

MAX_PARTS = 16
_NOT_A_FORM = "The body must be multipart/form-data, with the fields file and purpose."


class UploadForm:
    """Starlette's own parser would first copy the file to /tmp, outside any limit of ours."""

    def __init__(self, content_type: str, file: BinaryIO) -> None:
        """Its methods raise BadRequest."""
        self.filename: str | None = None
        self._file = file
        self._fields: dict[str, bytearray] = {}
        self._field: bytearray | None = None  # None in the file's part
        self._header, self._value, self._disposition = bytearray(), bytearray(), b""
        self._ended = False
        kind, options = parse_options_header(content_type)
        if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
            raise BadRequest(_NOT_A_FORM)
        try:
            self._parser = MultipartParser(
                options[b"boundary"],
                {
                    "on_header_field": lambda data, a, b: self._header.extend(data[a:b]),
                    "on_header_value": lambda data, a, b: self._value.extend(data[a:b]),
                    "on_header_end": self._end_header,
                    "on_headers_finished": self._begin_data,
                    "on_part_data": lambda data, a, b: self._add(data[a:b]),
                    "on_end": lambda: setattr(self, "_ended", True),
                },
            )
        except FormParserError:
            raise BadRequest(_NOT_A_FORM) from None

    def write(self, piece: bytes) -> None:
        try:
            self._parser.write(piece)
        except FormParserError:
            raise BadRequest(_NOT_A_FORM) from None

    def finish(self) -> dict[str, str]:
        """The fields beside the file."""
        if not self._ended:
            raise BadRequest("The form is cut short.")
        if self.filename is None:
            raise BadRequest("This field is required.", "file")
        return {name: value.decode(errors="replace") for name, value in self._fields.items()}

    def _end_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._disposition = bytes(self._value)
        self._header.clear()
        self._value.clear()

    def _begin_data(self) -> None:
        options, self._disposition = parse_options_header(self._disposition)[1], b""
        name = options.get(b"name", b"").decode(errors="replace")
        is_repeated = self.filename is not None if name == "file" else name in self._fields
        if is_repeated or len(self._fields) == MAX_PARTS:
            raise BadRequest(f"A form may have {MAX_PARTS} fields, and each of them once.")
        if name == "file":
            given = options.get(b"filename", b"upload").decode(errors="replace")
            self.filename, self._field = given[:MAX_NAME_CHARACTERS], None
        else:
            self._field = self._fields[name] = bytearray()

    def _add(self, data: bytes) -> None:
        if self._field is None:
            self._file.write(data)
        elif len(self._field) + len(data) > MAX_NAME_CHARACTERS:
            raise BadRequest(f"Only the field file may have more than {MAX_NAME_CHARACTERS} bytes.")
        else:
            self._field += data
