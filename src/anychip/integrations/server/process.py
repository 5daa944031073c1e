"""The socket and the signals."""

import signal
import socket
import sys
from contextlib import suppress
from functools import partial
from typing import Any

import uvicorn
from fastapi import FastAPI

from anychip.errors import AnychipError
from anychip.integrations.server.connections import Connection
from anychip.support.progress import log

_OWN_FILES = 256  # descriptors that are not for connections
_MACOS_OPEN_MAX = 10240  # its hard limit is infinite, but it may refuse more than this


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
    app: FastAPI,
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
    config = uvicorn.Config(app, http=http, ws="none", log_level=level, timeout_graceful_shutdown=drain_seconds)
    server = uvicorn.Server(config)
    # uvicorn sends the signal again once it has drained, which would end the process as a failure.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    bound.listen(2048)
    host, port = bound.getsockname()[:2]
    log.info("Serving on http://%s:%d/v1", f"[{host}]" if ":" in host else host, port)
    server.run([bound])


def _allow_connections(wanted: int) -> int:
    """Raises the limit on open files, which is often 1,024, and returns how many connections that leaves room for."""
    if sys.platform == "win32":
        return wanted
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for limit in (max(soft, _MACOS_OPEN_MAX), hard):  # the last one that is accepted holds
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return wanted if soft == resource.RLIM_INFINITY else min(wanted, max(soft - _OWN_FILES, soft // 2))
