"""What the server makes of the bytes on a connection."""

import asyncio
from unittest import mock

import pytest
import uvicorn
from starlette.requests import Request
from starlette.responses import Response
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from anychip.integrations.server.connections import Connection

OFFER = b"POST / HTTP/1.1\r\nConnection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nContent-Length: 5\r\n\r\n"


async def echo(scope, receive, send):
    await Response(b"<%b>" % await Request(scope, receive).body())(scope, receive, send)


def written(*pieces, kind=Connection, app=echo):
    async def talk():
        limits = {"seconds": 60, "max_connections": 1} if kind is Connection else {}
        config = uvicorn.Config(app, ws="none", log_config=None)
        connection = kind(config=config, server_state=ServerState(), app_state={}, **limits)
        connection.connection_made(transport := mock.Mock(is_closing=lambda: False, get_extra_info=lambda _: None))
        for piece in pieces:
            connection.data_received(piece) if piece else connection.connection_lost(None)
            for _ in range(9):
                await asyncio.sleep(0)
        return b"".join(call.args[0] for call in transport.write.call_args_list)

    return asyncio.run(talk())


@pytest.mark.parametrize("pieces", [[OFFER + b"hello"], [OFFER[:30], OFFER[30:], b"hel", b"lo"]])
def test_a_request_that_offers_http_2_keeps_its_body(pieces):
    assert written(*pieces, *pieces).count(b"<hello>") == 2


def test_uvicorn_itself_still_loses_that_body():
    """Once this fails, `Connection._parse` can go."""
    assert b"<hello>" not in written(OFFER + b"hello", kind=HttpToolsProtocol)


def test_a_running_request_hears_that_its_client_left_even_with_another_behind_it():
    heard = []

    async def listen(scope, receive, send):
        heard.extend([(await receive())["type"], (await receive())["type"]])

    written(b"GET / HTTP/1.1\r\n\r\n" * 2, b"", app=listen)
    assert heard == ["http.request", "http.disconnect"]


def test_headers_have_a_limit_and_a_body_does_not_count():
    assert b"more than 65536 bytes" in written(b"POST / HTTP/1.1\r\nA: ", *[b"a" * 7000] * 10)
    assert written(b"POST / HTTP/1.1\r\nContent-Length: 140000\r\n\r\n", *[b"a" * 70_000] * 2).endswith(b"a>")
    assert b" 400 " in written(b"CONNECT a:80 HTTP/1.1\r\n\r\n")
