"""Django settings, read from environment variables.

Importing this module starts no process and writes no file, so `lint` runs anywhere.
"""

import os
import re
from pathlib import Path
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.utils.csp import CSP
from django.utils.functional import lazy

from portal.accounts.sso.config import OIDCConfig
from portal.db.cluster import PrivateCluster
from portal.db.config import parse_database_url
from portal.utils.data_directory import get_default_data_directory, load_or_create_key


def _get_env(name: str, default: str = "") -> str:
    """Return the environment variable `name`, stripped, or `default` if it is unset or blank."""
    return os.environ.get(name, "").strip() or default


def _get_env_int(name: str, default: int, max_value: int = 2**31 - 1) -> int:
    """Return the environment variable `name` as an integer from 1 to `max_value`, or raise `ImproperlyConfigured`."""
    value = _get_env(name, str(default))
    if not (value.isdecimal() and 1 <= int(value) <= max_value):
        raise ImproperlyConfigured(f"{name} must be an integer from 1 to {max_value}, not {value!r}.")
    return int(value)


# The portal's own settings

# Unlike `Path.expanduser`, `os.path.expanduser` does not raise if the home directory is unknown.
_data_path = os.path.expanduser(_get_env("FIGURE_PORTAL_DATA") or get_default_data_directory())  # noqa: PTH111
DATA_DIRECTORY = Path(_data_path).resolve()
SECRET_KEY = _get_env("FIGURE_PORTAL_SECRET_KEY") or lazy(load_or_create_key, str)(DATA_DIRECTORY / "secret.key")
SEAL_KEY_FILE = DATA_DIRECTORY / "seal.key"
SEAL_KEY = _get_env("FIGURE_PORTAL_SEAL_KEY") or lazy(load_or_create_key, str)(SEAL_KEY_FILE)
REQUIRED_APPROVALS = _get_env_int("FIGURE_PORTAL_APPROVALS", 1)
FIGURES_PER_MINUTE = _get_env_int("FIGURE_PORTAL_RATE_LIMIT", 10_000_000)
PUBLIC_URL = _get_env("FIGURE_PORTAL_PUBLIC_URL").lower().rstrip("/")
TRUSTED_PROXIES = _get_env("FIGURE_PORTAL_PROXIES", "127.0.0.1,::1" if PUBLIC_URL else "")
LOG_LEVEL = _get_env("FIGURE_PORTAL_LOG_LEVEL", "info").upper()

if LOG_LEVEL not in ("DEBUG", "INFO", "WARNING", "ERROR"):
    raise ImproperlyConfigured(f"FIGURE_PORTAL_LOG_LEVEL must be debug, info, warning or error, not {LOG_LEVEL!r}.")

OIDC: OIDCConfig | None = None
if _get_env("FIGURE_PORTAL_OIDC_ISSUER") or _get_env("FIGURE_PORTAL_OIDC_CLIENT_ID"):
    OIDC = OIDCConfig(
        issuer=_get_env("FIGURE_PORTAL_OIDC_ISSUER").rstrip("/"),
        client_id=_get_env("FIGURE_PORTAL_OIDC_CLIENT_ID"),
        client_secret=_get_env("FIGURE_PORTAL_OIDC_CLIENT_SECRET"),
        role_mapping=_get_env("FIGURE_PORTAL_OIDC_ROLES"),
        groups_claim=_get_env("FIGURE_PORTAL_OIDC_GROUPS_CLAIM", "groups"),
        key_lifetime_days=_get_env_int("FIGURE_PORTAL_OIDC_KEY_DAYS", 7, max_value=365),
    )

_password_mode = _get_env("FIGURE_PORTAL_PASSWORDS", "on").lower()
if _password_mode not in ("on", "off"):
    raise ImproperlyConfigured(f"FIGURE_PORTAL_PASSWORDS must be on or off, not {_password_mode!r}.")
PASSWORD_LOGIN_ENABLED = _password_mode == "on"
if not (PASSWORD_LOGIN_ENABLED or OIDC):
    raise ImproperlyConfigured("FIGURE_PORTAL_PASSWORDS=off needs FIGURE_PORTAL_OIDC_ISSUER, or nobody could sign in.")

# Database

PRIVATE_DATABASE = not _get_env("DATABASE_URL")
DATABASES = {"default": parse_database_url(_get_env("DATABASE_URL") or PrivateCluster(DATA_DIRECTORY).url)}

# The site

PORTAL_APPS = ["portal", "registry", "figures"]  # Each may import only those before it.
INSTALLED_APPS = [
    *PORTAL_APPS,
    "unfold.apps.BasicAppConfig",
    "portal.apps.PortalAdminConfig",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.postgres",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "axes",
    "drf_spectacular",
    "drf_spectacular_sidecar",
]
MIDDLEWARE = [
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "django.middleware.csp.ContentSecurityPolicyMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "portal.http.handlers.ProblemMiddleware",
    "axes.middleware.AxesMiddleware",
]
SILENCED_SYSTEM_CHECKS = [
    "security.W001",  # The gateway runs SecurityMiddleware, since the requests that it batches skip MIDDLEWARE.
    "security.W005",  # HSTS includeSubDomains would affect hosts other than the portal.
    "security.W021",  # HSTS preload requires includeSubDomains.
]
ROOT_URLCONF = "portal.urls"
TEMPLATES: list[dict[str, Any]] = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        # The location in a checkout. The wheel has them in `portal/templates`, which APP_DIRS finds.
        "DIRS": [Path(__file__).parent.parent / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ],
        },
    }
]
STATIC_URL = "/static/"
WHITENOISE_USE_FINDERS = True
TIME_ZONE = "UTC"
USE_I18N = False
DATA_UPLOAD_MAX_MEMORY_SIZE = None  # The gateway enforces each route's limit.

UNFOLD = {
    "SITE_TITLE": "Figure portal",
    "SITE_HEADER": "Figure portal",
    "SITE_SYMBOL": "verified",
    "SITE_URL": None,
    "SITE_FAVICONS": [{"rel": "icon", "type": "image/svg+xml", "href": "/static/portal/icon.svg"}],
    "SHOW_HISTORY": False,
    "STYLES": ["/static/portal/portal.css"],
    "SCRIPTS": ["/static/portal/portal.js"],
    "SIDEBAR": {"navigation": "portal.admin.navigation.build_sidebar"},
    "COLORS": {
        "primary": {
            "50": "#eef2ff",
            "100": "#e0e7ff",
            "200": "#c7d2fe",
            "300": "#a5b4fc",
            "400": "#818cf8",
            "500": "#818cf8",
            "600": "#4f46e5",
            "700": "#4338ca",
            "800": "#3730a3",
            "900": "#312e81",
            "950": "#1e1b4b",
        }
    },
}

# API

REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": ["portal.api.authentication.BearerAuthentication"],
    "DEFAULT_PERMISSION_CLASSES": ["portal.api.authentication.HasRole"],
    "DEFAULT_PARSER_CLASSES": ["rest_framework.parsers.JSONParser"],
    "DEFAULT_RENDERER_CLASSES": ["portal.api.renderers.ExactJSONRenderer"],
    "DEFAULT_CONTENT_NEGOTIATION_CLASS": "portal.api.renderers.NoNegotiation",
    "DEFAULT_SCHEMA_CLASS": "portal.api.schema.PortalAutoSchema",
    "EXCEPTION_HANDLER": "portal.api.renderers.handle_api_exception",
    "UNAUTHENTICATED_USER": None,
}
SPECTACULAR_SETTINGS = {
    "TITLE": "Figure portal",
    "DESCRIPTION": "Send a figure and branch on the decision's `outcome`: a blocked figure is a 201 too.",
    "VERSION": "1",
    "OAS_VERSION": "3.1.0",
    "SCHEMA_PATH_PREFIX": "/api/v1",
    "SERVE_INCLUDE_SCHEMA": False,
    "SERVE_AUTHENTICATION": [],
    "SWAGGER_UI_DIST": "SIDECAR",
    "SWAGGER_UI_FAVICON_HREF": "/static/portal/icon.svg",
    "SWAGGER_UI_SETTINGS": {"deepLinking": True, "validatorUrl": None},
    "POSTPROCESSING_HOOKS": [],
}

# Access

AUTH_USER_MODEL = "portal.Person"
AUTHENTICATION_BACKENDS = ["axes.backends.AxesStandaloneBackend", "portal.accounts.auth.PasswordlessBackend"]
if PASSWORD_LOGIN_ENABLED:
    AUTHENTICATION_BACKENDS.append("django.contrib.auth.backends.ModelBackend")
SESSION_COOKIE_AGE = 8 * 3600  # One working day.
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": "django.contrib.auth.password_validation.UserAttributeSimilarityValidator"},
    {"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator", "OPTIONS": {"min_length": 12}},
    {"NAME": "django.contrib.auth.password_validation.CommonPasswordValidator"},
    {"NAME": "django.contrib.auth.password_validation.NumericPasswordValidator"},
]
LOGIN_URL = LOGOUT_REDIRECT_URL = "admin:login"
LOGIN_REDIRECT_URL = "admin:index"
CSRF_FAILURE_VIEW = "portal.admin.session_expiry.handle_csrf_failure"

# Lock out a username and IP address pair, so that one user's failures do not affect others behind the same NAT.
AXES_LOCKOUT_PARAMETERS = [["username", "ip_address"]]
AXES_FAILURE_LIMIT = 5
AXES_COOLOFF_TIME = 0.25  # hours
AXES_RESET_COOL_OFF_ON_FAILURE_DURING_LOCKOUT = False
AXES_RESET_ON_SUCCESS = True
AXES_LOCKOUT_TEMPLATE = "portal/locked_out.html"
AXES_DISABLE_ACCESS_LOG = True
AXES_ENABLE_ADMIN = False

SECURE_CSP = {
    "default-src": [CSP.SELF],
    "script-src": [CSP.SELF, CSP.UNSAFE_EVAL],  # Unfold's Alpine.js evaluates its attributes.
    "style-src": [CSP.SELF, CSP.UNSAFE_INLINE],
    "img-src": [CSP.SELF, "data:"],
    "base-uri": [CSP.NONE],
    "form-action": [CSP.SELF],
    "frame-ancestors": [CSP.NONE],
    "object-src": [CSP.NONE],
}

ALLOWED_HOSTS = ["*"]
if PUBLIC_URL:
    _public_url_match = re.fullmatch(r"https?://(?P<host>[a-z0-9_.-]+|\[[0-9a-f:]+\])(:[0-9]+)?", PUBLIC_URL)
    if _public_url_match is None:
        raise ImproperlyConfigured("FIGURE_PORTAL_PUBLIC_URL must look like https://figures.example.com.")
    ALLOWED_HOSTS = [_public_url_match["host"], "localhost", "127.0.0.1", "[::1]"]
    CSRF_TRUSTED_ORIGINS = [PUBLIC_URL]
if PUBLIC_URL.startswith("https://"):
    SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
    SECURE_SSL_REDIRECT = SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = True
    SECURE_SSL_HOST = PUBLIC_URL.removeprefix("https://")
    SECURE_REDIRECT_EXEMPT = ["^metrics/?$"]  # Scraped from each node, not through the proxy.
    SECURE_HSTS_SECONDS = 365 * 24 * 3600

LOGGING: dict[str, Any] = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"json": {"()": "portal.logs.JSONLogFormatter"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "json"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {
        **{app: {"level": LOG_LEVEL} for app in PORTAL_APPS},
        "django": {"handlers": [], "level": "ERROR"},
        "django.security.DisallowedModelAdminLookup": {"level": "CRITICAL"},  # Caused by a mistyped URL.
        "axes": {"level": "ERROR"},  # Its warnings include the submitted username, which may be a password.
    },
}
