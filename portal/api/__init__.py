"""Base classes for the REST API: views, serializers, fields, authentication and the OpenAPI schema."""
