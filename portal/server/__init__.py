"""The ASGI gateway in front of Django, and the uvicorn configuration that `serve` runs it with."""
