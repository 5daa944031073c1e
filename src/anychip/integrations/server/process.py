"""The socket and the signals."""

import gc
import signal
import socket
import sys
from functools import partial
from typing import Any

import uvicorn
from starlette.applications import Starlette

from anychip.errors import AnychipError
from anychip.integrations.server.connections import Connection
from anychip.support.open_files import raise_limit
from anychip.support.progress import log

_OWN_FILES = 256  # descriptors that are not for connections


def listen(host: str, port: int) -> socket.socket:
    """A bound socket, which refuses connections until it is served. So a taken port shows before the model loads."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.socket(family, kind, protocol)
        if sys.platform == "win32":  # where SO_REUSEADDR takes a port away from another server
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_EXCLUSIVEADDRUSE, 1)
        else:
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except (OSError, OverflowError, UnicodeError) as error:
        raise AnychipError(f"Cannot listen on {host}:{port}: {error}. Choose another --host or --port.") from error
    return bound


def serve(
    app: Starlette,
    bound: socket.socket,
    *,
    max_connections: int,
    client_timeout: float,
    drain_seconds: int | None,
    access_log: bool,
) -> None:
    """Serve until SIGTERM or Ctrl-C, and then until the requests that have begun are answered."""
    level = "info" if access_log else "warning"
    http: Any = partial(Connection, seconds=client_timeout, max_connections=_allow_connections(max_connections))
    config = uvicorn.Config(
        app, http=http, ws="none", log_level=level, timeout_graceful_shutdown=drain_seconds, proxy_headers=access_log
    )
    server = uvicorn.Server(config)
    # uvicorn sends the signal again once it has drained, which would end the process as a failure.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    bound.listen(2048)
    host, port = bound.getsockname()[:2]
    log.info("Serving on http://%s:%d/v1", f"[{host}]" if ":" in host else host, port)
    gc.freeze()  # or each full collection would walk all that was loaded
    server.run([bound])


def _allow_connections(wanted: int) -> int:
    """Raises the limit on open files, which is often 1,024, and returns how many connections that leaves room for."""
    limit = raise_limit()
    return wanted if limit is None else min(wanted, max(limit - _OWN_FILES, limit // 2))
