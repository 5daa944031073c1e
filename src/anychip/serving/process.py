"""The socket and the signals."""

import signal
import socket

import uvicorn
from fastapi import FastAPI

from anychip.errors import AnychipError
from anychip.progress import log


def listen(host: str, port: int) -> socket.socket:
    """Bound, but refusing connections until it is served. So a port that is taken shows before the model is loaded."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except (OSError, OverflowError, UnicodeError) as error:
        raise AnychipError(f"Cannot listen on {host}:{port}: {error}. Choose another --host or --port.") from error
    return bound


def serve(app: FastAPI, bound: socket.socket, drain_seconds: int | None, access_log: bool) -> None:
    """Until SIGTERM or Ctrl-C, and then until the requests that have begun are answered."""
    level = "info" if access_log else "warning"
    server = uvicorn.Server(uvicorn.Config(app, log_level=level, timeout_graceful_shutdown=drain_seconds))
    # uvicorn sends the signal again once it has drained, which would end the process as a failure.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    bound.listen(2048)
    host, port = bound.getsockname()[:2]
    log.info("Serving on http://%s:%d/v1", f"[{host}]" if ":" in host else host, port)
    server.run([bound])
