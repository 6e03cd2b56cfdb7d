"""Settings for `make dev`. Tracebacks can quote a withheld amount, so with DEBUG `serve` binds only to loopback."""

from portal.settings import *  # noqa: F403
from portal.settings import LOGGING, TEMPLATES

DEBUG = True
ALLOWED_HOSTS = ["localhost", "127.0.0.1", "[::1]"]

# Omit the cached loader, so that template edits take effect on the next request.
_loaders = ["django.template.loaders.filesystem.Loader", "django.template.loaders.app_directories.Loader"]
TEMPLATES[0]["APP_DIRS"] = False
TEMPLATES[0]["OPTIONS"]["loaders"] = _loaders

LOGGING["formatters"]["plain"] = {"format": "%(levelname)s %(name)s: %(message)s"}
LOGGING["handlers"]["stderr"]["formatter"] = "plain"
