"""The admin site, and the base classes of its views, forms and model admins."""
