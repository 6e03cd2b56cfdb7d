"""Authlib's OpenID Connect client with a deadline and a concurrency limit, and the errors of a failed sign-in."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import Any, NamedTuple, override

import httpx
import msgspec
import requests
from authlib.integrations.base_client.errors import InvalidIDTokenError, InvalidUserInfoError, MismatchingIssuerError
from authlib.integrations.django_client import DjangoIntegration, DjangoOAuth2App
from authlib.integrations.requests_client import OAuth2Session
from authlib.oauth2.rfc6749 import OAuth2Token
from authlib.oidc.core import UserInfo
from django.http import HttpRequest
from joserfc.errors import ClaimError, ExpiredTokenError

from portal import timeouts
from portal.accounts.sso.config import OIDCConfig, is_secure_url

RETRY_ADVICE = "Try again. If the error persists, contact the portal's operator."
CONTACT_OPERATOR_ADVICE = "Contact the portal's operator, and include the request id."
CONTACT_ADMIN_ADVICE = "Contact a portal admin."
CONTACT_PROVIDER_ADVICE = "Contact the administrator of your company's identity provider."

MAX_OIDC_THREAD_COUNT = 3  # Per worker, so that a slow provider leaves threads to serve pages.
CLOCK_SKEW_SECONDS = 30
# Public-key algorithms only. By default Authlib accepts those that the provider lists, including HMAC.
OIDC_SIGNING_ALGORITHMS = [
    "RS256",
    "RS384",
    "RS512",
    "PS256",
    "PS384",
    "PS512",
    "ES256",
    "ES384",
    "ES512",
    "EdDSA",
    "Ed25519",
]
CLAIM_ERROR_MESSAGES = {
    "iss": "has an unexpected issuer",
    "aud": "has an unexpected audience",
    "azp": "has an unexpected authorized party",
    "nonce": "has a nonce that does not match this sign-in",
    "iat": "has an invalid timestamp, possibly because of clock skew",
    "nbf": "has an invalid timestamp, possibly because of clock skew",
}


class SignInError(Exception):
    """A failed sign-in. The error page displays `reason` and `advice` with HTTP `status`. `cause` is only logged."""

    def __init__(self, reason: str, advice: str, *, status: int = 403, cause: str = "") -> None:
        super().__init__(reason)
        self.reason, self.advice, self.status, self.cause = reason, advice, status, cause


class ProviderBusyError(SignInError):
    """The maximum number of threads are already waiting for the identity provider."""

    def __init__(self) -> None:
        super().__init__("The identity provider is responding slowly.", "This page retries automatically.", status=503)


class OIDCConfigurationError(SignInError):
    """The issuer, the client credentials or an endpoint URL is misconfigured."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            "The portal's settings don't match the identity provider.", CONTACT_OPERATOR_ADVICE, status=502, cause=cause
        )


class OIDCVerificationError(SignInError):
    """An ID token or UserInfo response failed verification. `description` completes the sentence in `reason`."""

    def __init__(self, description: str, cause: str = "") -> None:
        super().__init__(f"The identity provider's response {description}.", CONTACT_OPERATOR_ADVICE, cause=cause)


class OIDCProfile(NamedTuple):
    """The verified claims that identify a person."""

    subject: str
    name: str
    email: str
    groups: list[object] | None  # None if the provider sent no groups claim.


class OIDCMetadata(msgspec.Struct):
    """The members of the discovery document that the portal uses."""

    authorization_endpoint: str
    token_endpoint: str
    jwks_uri: str
    userinfo_endpoint: str | None = None
    scopes_supported: tuple[str, ...] = ()
    token_endpoint_auth_methods_supported: tuple[str, ...] = ("client_secret_basic",)


class ConcurrencyLimiter:
    """Context manager that admits `MAX_OIDC_THREAD_COUNT` threads at a time.

    Other threads wait until `timeouts.OIDC_QUEUE` after the last admission, then raise `ProviderBusyError`.
    """

    def __init__(self) -> None:
        self._semaphore = threading.BoundedSemaphore(MAX_OIDC_THREAD_COUNT)
        self._queue_deadline = timeouts.Deadline(0)

    def __enter__(self) -> None:
        if not self._semaphore.acquire(timeout=self._queue_deadline.remaining_seconds):
            raise ProviderBusyError
        self._queue_deadline = timeouts.Deadline(timeouts.OIDC_QUEUE)

    def __exit__(self, *exc_info: object) -> None:
        self._semaphore.release()


_limiter = ConcurrencyLimiter()


class DeadlineSession(OAuth2Session):
    """Send Authlib's requests through httpx, and cancel them at `deadline`.

    The `requests` timeout restarts with each byte received, and a blocking read can't be cancelled.
    httpx also reads SSL_CERT_FILE, and follows no redirect, which could lead to a plain HTTP URL.
    """

    def __init__(self, *, deadline: timeouts.Deadline, **kwargs: Any) -> None:
        super().__init__(trust_env=False, **kwargs)  # Otherwise requests adds credentials from ~/.netrc.
        del self.headers["Accept-Encoding"]  # httpx lists the encodings that it can decode.
        self.deadline = deadline

    @override
    def send(self, request: requests.PreparedRequest, **kwargs: Any) -> requests.Response:
        try:
            httpx_response = asyncio.run(self._send_with_deadline(request))
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:  # OSError includes TimeoutError.
            raise SignInError(
                "The identity provider can't be reached.", RETRY_ADVICE, status=503, cause=repr(error)
            ) from None
        if httpx_response.is_redirect:
            raise requests.HTTPError(f"{httpx_response.status_code} redirect for url: {request.url}")
        response = requests.Response()
        response.status_code, response.reason = httpx_response.status_code, httpx_response.reason_phrase
        response.url, response.raw = str(request.url), BytesIO(httpx_response.content)
        response.headers.update(httpx_response.headers)
        return response

    async def _send_with_deadline(self, request: Any) -> httpx.Response:
        async with asyncio.timeout(self.deadline.remaining_seconds), httpx.AsyncClient(timeout=None) as client:
            return await client.request(request.method, request.url, headers=request.headers, content=request.body)

    @override
    def parse_response_token(self, resp: requests.Response) -> OAuth2Token:
        if resp.status_code == 401 or (400 <= resp.status_code < 500 and b"_client" in resp.content):
            raise OIDCConfigurationError("The token endpoint rejected the client id or secret.")
        if resp.status_code == 400:
            raise SignInError(
                "The identity provider rejected the authorization code. It may be already used or expired.",
                RETRY_ADVICE,
            )
        return super().parse_response_token(resp)


class OIDCClient(DjangoOAuth2App):
    """Client for the authorization code flow with PKCE.

    Create one per request: it caches the provider's metadata and keys, and its deadline starts at creation.
    """

    client_cls: Any = DeadlineSession

    def __init__(self, config: OIDCConfig) -> None:
        super().__init__(
            DjangoIntegration("sso"),
            client_id=config.client_id,
            client_secret=config.client_secret,
            server_metadata_url=f"{config.issuer}/.well-known/openid-configuration",
            client_kwargs={"code_challenge_method": "S256", "deadline": timeouts.Deadline(timeouts.OIDC)},
        )
        self.config = config

    @contextmanager
    def connect(self) -> Iterator[None]:
        """Run discovery, then the block, within the concurrency limit. Convert every error to a `SignInError`."""
        try:
            with _limiter:
                self._apply_metadata()
                yield
        except SignInError:
            raise
        except MismatchingIssuerError as error:
            raise OIDCConfigurationError(error.description) from None
        except Exception as error:  # Malformed JSON members raise AttributeError, TypeError and others in Authlib.
            cause = f"{type(error).__name__}: {error}"[:500]
            raise SignInError(
                "The identity provider returned an invalid response.", RETRY_ADVICE, status=502, cause=cause
            ) from None

    def _apply_metadata(self) -> None:
        """Fetch and validate the discovery document, then select the algorithms, scopes and client authentication."""
        metadata = msgspec.convert(self.load_server_metadata(), OIDCMetadata)
        for url in (
            metadata.authorization_endpoint,
            metadata.token_endpoint,
            metadata.jwks_uri,
            metadata.userinfo_endpoint,
        ):
            if url is not None and not is_secure_url(url):
                raise OIDCConfigurationError(f"The endpoint {url!r} is neither https nor on loopback.")
        self.server_metadata["id_token_signing_alg_values_supported"] = OIDC_SIGNING_ALGORITHMS
        self.server_metadata["userinfo_signing_alg_values_supported"] = OIDC_SIGNING_ALGORITHMS
        # Some providers send groups only for this scope, and others reject an unknown scope.
        self.client_kwargs["scope"] = "openid profile email" + " groups" * ("groups" in metadata.scopes_supported)
        if "client_secret_basic" not in metadata.token_endpoint_auth_methods_supported:
            self.client_kwargs["token_endpoint_auth_method"] = "client_secret_post"

    def fetch_profile(self, request: HttpRequest) -> OIDCProfile:
        """Exchange the authorization code in `request` for verified claims. Call it inside `connect()`."""
        self.fetch_jwk_set()  # Before the exchange, so that a failure leaves the code valid for a reload.
        # By default, Authlib accepts an empty `sub` or `azp`.
        claims_options = {"sub": {"essential": True}, "azp": {"value": self.client_id}}
        token = self.authorize_access_token(request, leeway=CLOCK_SKEW_SECONDS, claims_options=claims_options)
        if "id_token" not in token:  # Authlib then verifies nothing, and `userinfo` could be the provider's member.
            raise ValueError("The token response has no `id_token`.")
        claims = token["userinfo"]
        if _sanitize_text(claims["sub"]) != claims["sub"]:
            raise OIDCVerificationError("has a subject that is not printable text of at most 255 characters")
        has_profile_claims = self.config.groups_claim in claims and "preferred_username" in claims
        if not has_profile_claims and self.server_metadata.get("userinfo_endpoint") and token.get("access_token"):
            claims = self._fetch_userinfo(token) | claims
        groups, email = claims.get(self.config.groups_claim), _sanitize_text(claims.get("email"))
        if not (groups is None or isinstance(groups, list)):
            groups = [groups]
        return OIDCProfile(claims["sub"], _sanitize_text(claims.get("preferred_username")) or email, email, groups)

    @override
    def parse_id_token(self, *args: Any, **kwargs: Any) -> UserInfo | None:
        try:
            return super().parse_id_token(*args, **kwargs)
        except (InvalidIDTokenError, KeyError, TypeError, ValueError) as error:  # Malformed keys raise the last three.
            match error.__cause__:
                case ExpiredTokenError():
                    raise OIDCVerificationError("has expired, possibly because of clock skew") from None
                case ClaimError(claim=claim, description=description):
                    message = CLAIM_ERROR_MESSAGES.get(claim, "has a missing or invalid claim")
                    raise OIDCVerificationError(message, description) from None
            raise OIDCVerificationError("has an invalid signature", type(error.__cause__ or error).__name__) from None

    def _fetch_userinfo(self, token: OAuth2Token) -> UserInfo:
        try:
            # Omit `expires_at`: Authlib treats an access token with 60 seconds left as expired.
            return self.userinfo(token={"access_token": token["access_token"], "userinfo": token["userinfo"]})
        except InvalidUserInfoError as error:
            if error.__cause__:  # A signed response failed validation.
                raise
            raise OIDCVerificationError(
                "has different subjects in the ID token and UserInfo", error.description
            ) from None


def _sanitize_text(claim: object) -> str:
    """Return `claim` as at most 255 printable characters, or "" if it is not a string."""
    text = claim.strip()[:255] if isinstance(claim, str) else ""
    return "".join(character if character.isprintable() else "\ufffd" for character in text)
