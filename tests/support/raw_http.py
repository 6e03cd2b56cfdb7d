"""HTTP over raw sockets, for requests that a client library would refuse to send."""

import json
import socket
from http.client import HTTPResponse

from portal.utils import exactjson
from tests.factories import make_figure

VALID_FIGURE_BODY = exactjson.encode(make_figure())


def build_request_head(path, key, length, *extra_headers):
    """Return a POST's request line and headers. A `length` of None selects chunked encoding."""
    framing = "Transfer-Encoding: chunked" if length is None else f"Content-Length: {length}"
    lines = [f"POST {path} HTTP/1.1", "Host: x", f"Authorization: Bearer {key}", framing, *extra_headers]
    return "\r\n".join([*lines, "", ""]).encode()


def open_raw_connection(node, *parts):
    """Connect to `node`, send each of `parts`, and return the open socket."""
    client = socket.create_connection(("127.0.0.1", node.port), 60)
    for part in parts:
        client.sendall(part)
    return client


def read_raw_response(client):
    """Read one response from the socket `client`, and return its status and decoded JSON body."""
    response = HTTPResponse(client)
    response.begin()
    return response.status, json.loads(response.read())
