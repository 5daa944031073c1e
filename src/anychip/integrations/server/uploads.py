"""A form with one file. The file goes to a temporary one as it arrives."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import ExitStack
from typing import Any, BinaryIO

from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from anychip.integrations.server.admission import Quota
from anychip.integrations.server.http_errors import HttpError

_FILES = 32  # of the largest size, that may be held at once
_MAX_FIELDS, _MAX_FIELD_BYTES = 64, 1 << 16
_SLOWEST = 1 << 14  # bytes a second, on average, after the client's timeout


class UploadReader:
    """The limits on the uploads that are held at one time."""

    def __init__(self, max_bytes: int, seconds: float):
        self._max_bytes, self._seconds = max_bytes, seconds
        self._held = Quota(_FILES * max_bytes, "The server is busy with other uploads")

    async def read(self, request: Request, until: ExitStack) -> tuple[BinaryIO, dict[str, Any]]:
        """The part named "file", and the other fields. One whose name ends in [] is a list."""
        self._check_size(int(request.headers.get("content-length", 0)))
        if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            raise HttpError(400, "The body must be multipart/form-data, with the recording as its file.", None, "file")
        limits = {"max_files": 1, "max_fields": _MAX_FIELDS, "max_part_size": _MAX_FIELD_BYTES}
        try:
            form = await MultiPartParser(request.headers, self._chunks(request, until), **limits).parse()
        except (MultiPartException, ValueError) as error:
            raise HttpError(400, f"The form cannot be read: {str(error).rstrip('.'):.200}.") from error
        for _, value in form.multi_items():
            if isinstance(value, UploadFile):
                until.enter_context(value.file)
        if not isinstance(upload := form.get("file"), UploadFile):
            raise HttpError(400, "The form has no file. Send the recording as a part named file.", None, "file")
        fields = {name.removesuffix("[]"): form.getlist(name) if name.endswith("[]") else form[name] for name in form}
        return upload.file, {name: value for name, value in fields.items() if name != "file"}

    async def _chunks(self, request: Request, until: ExitStack) -> AsyncGenerator[bytes, None]:
        stream, size, loop = request.stream(), 0, asyncio.get_running_loop()
        began = loop.time()
        while True:
            try:
                async with asyncio.timeout_at(min(loop.time(), began + size / _SLOWEST) + self._seconds):
                    chunk = await anext(stream, None)
            except TimeoutError:
                raise HttpError(408, "The upload has stalled.", "request_timeout") from None
            if chunk is None:
                return
            self._check_size(size := size + len(chunk))
            self._held.take(len(chunk), until)
            yield chunk

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise HttpError(413, f"The upload has more than {self._max_bytes} bytes.", "request_too_large", "file")
