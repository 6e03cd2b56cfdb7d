"""A mock OpenID Connect provider on loopback, which tests can make return invalid data, fail or hang."""

import base64
import hashlib
import json
import secrets
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

from joserfc import jwt
from joserfc.jwk import RSAKey

CLIENT_ID, CLIENT_SECRET = "portal", "s3cret:+/&"
PROVIDER_SIGNING_KEY = RSAKey.generate_key(parameters={"kid": "one"})


class OIDCProvider(ThreadingHTTPServer):
    def __init__(self, port=0, ssl_context=None):
        super().__init__(("127.0.0.1", port), OIDCRequestHandler)
        if ssl_context:
            self.socket = ssl_context.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if ssl_context else 'http'}://127.0.0.1:{self.server_port}"
        self.metadata = {"issuer": self.url} | {
            name: f"{self.url}/{name}"
            for name in ("authorization_endpoint", "token_endpoint", "jwks_uri", "userinfo_endpoint")
        }
        self.sign = lambda claims: jwt.encode({"alg": "RS256", "kid": "one"}, claims, PROVIDER_SIGNING_KEY)
        self.grants = {}  # By authorization code: the authorization request's parameters, and the claims.
        self.userinfo = {}
        self.response_overrides = {}  # By path: the status and body to return instead.
        self.token_members = {"access_token": "token"}
        self.response_headers = {}
        self.byte_delays = {}  # By path: the seconds before each byte of the response, including its headers.
        self.requests = []  # (path, Authorization header)
        self.responses_enabled = threading.Event()  # Clear it to make every request hang.
        self.responses_enabled.set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *exception):
        self.responses_enabled.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *arguments):
        """Ignore errors, which occur when the portal closes the connection early."""

    def authorize(self, url, **claims):
        """Grant the authorization request at `url`, and return the query parameters for the callback.

        `claims` override the ID token's defaults, and a value of None removes the claim.
        """
        query, code, now = dict(parse_qsl(urlsplit(url).query)), secrets.token_hex(), int(time.time())
        claims = {"iss": self.url, "aud": CLIENT_ID, "nonce": query["nonce"], "iat": now, "exp": now + 600} | claims
        self.grants[code] = query, {name: value for name, value in claims.items() if value is not None}
        return {"code": code, "state": query["state"]}

    def exchange_code(self, form, authorization):
        """Return the token endpoint's status and body. Codes are reusable, so only the portal can refuse a replay."""
        client = form.get("client_id"), form.get("client_secret")
        if authorization:
            client = tuple(map(unquote, base64.b64decode(authorization.split()[1]).decode().split(":")))
        if client != (CLIENT_ID, CLIENT_SECRET):
            return 401, {"error": "invalid_client"}
        query, claims = self.grants.get(form.get("code"), ({}, {}))
        challenge = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest()).decode()
        if (query.get("code_challenge"), query.get("redirect_uri")) != (challenge.rstrip("="), form["redirect_uri"]):
            return 400, {"error": "invalid_grant"}
        self.userinfo.setdefault("sub", claims.get("sub"))
        return 200, {"id_token": self.sign(claims)} | self.token_members


class OIDCRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        provider = self.server
        documents = {
            "/.well-known/openid-configuration": provider.metadata,
            "/jwks_uri": {"keys": [PROVIDER_SIGNING_KEY.as_dict(private=False)]},
            "/userinfo_endpoint": provider.userinfo,
        }
        self.send_json(200, documents[self.path])

    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        self.send_json(*self.server.exchange_code(form, self.headers["Authorization"]))

    def send_json(self, status, document):
        self.server.requests.append((self.path, self.headers["Authorization"]))
        self.server.responses_enabled.wait()
        status, body = self.server.response_overrides.get(self.path, (status, json.dumps(document).encode()))
        if delay := self.server.byte_delays.get(self.path):
            for byte in b"HTTP/1.0 %d \r\n\r\n%b" % (status, body):
                time.sleep(delay)
                self.wfile.write(bytes([byte]))
            return
        self.send_response(status)
        for name, value in self.server.response_headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass
