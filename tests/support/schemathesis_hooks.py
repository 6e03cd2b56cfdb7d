"""Makes Schemathesis serialize JSON Lines request bodies as plain text."""

import schemathesis

schemathesis.serializer.alias("application/x-ndjson", "text/plain")
