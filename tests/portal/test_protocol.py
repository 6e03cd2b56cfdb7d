"""The HTTP protocol class, on an in-process uvicorn server."""

import socket
import threading

import pytest
import uvicorn

from portal.server.gateway import Gateway
from portal.server.runner import UVICORN_OPTIONS
from tests.support.processes import wait_until


@pytest.fixture
def address():
    """The address of a uvicorn with the options of `serve`, apart from a short timeout for headers."""
    server = uvicorn.Server(uvicorn.Config(Gateway, **UVICORN_OPTIONS | {"timeout_keep_alive": 1}))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        wait_until(lambda: server.started)
        yield listener.getsockname()
        server.should_exit = True
        thread.join()


@pytest.mark.parametrize("data", [b"", b"GET /healthz HTTP/1.1\r\nHost"], ids=["silent", "partial headers"])
def test_connection_without_complete_headers_is_closed(address, data):
    with socket.create_connection(address, timeout=30) as client:
        client.sendall(data)
        assert client.recv(100) == b""
