"""The ASGI entry point, for running the portal under an external server instead of `serve`."""

import os

import django

lazy from portal.server.gateway import Gateway

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "portal.settings")
django.setup(set_prefix=False)

application = Gateway()
