"""The portal's settings, with a temporary data directory. With DATABASE_URL, tests use a database on that server."""

import atexit
import os
import shutil
import sys
import tempfile
from pathlib import Path

for name in [name for name in os.environ if name.startswith("FIGURE_PORTAL_")]:
    del os.environ[name]
os.environ["FIGURE_PORTAL_DATA"] = tempfile.mkdtemp(prefix="figure-portal-tests-")
atexit.register(shutil.rmtree, os.environ["FIGURE_PORTAL_DATA"], ignore_errors=True)

# Many container images set PYTHONDONTWRITEBYTECODE, which triples the start time of each command and xdist worker.
if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
    sys.dont_write_bytecode = False
    sys.pycache_prefix = os.environ["PYTHONPYCACHEPREFIX"] = str(Path(__file__).parents[1] / ".pytest_cache/bytecode")

from portal.settings import *  # noqa: E402, F403

PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
