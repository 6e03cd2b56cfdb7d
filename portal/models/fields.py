"""Fields that take their value from the database's clock when a row is inserted.

A `default` would query whenever a model is instantiated, which Django's system checks do without a database.
"""

from typing import Any

from django.db import models

from portal import clock
from portal.ids import generate_id


class InsertTimeField(models.DateTimeField):
    """Set to the database's time on insert, unless the caller has set it."""

    def pre_save(self, model_instance: models.Model, add: bool) -> Any:
        if add and getattr(model_instance, self.attname) is None:
            setattr(model_instance, self.attname, clock.now())
        return super().pre_save(model_instance, add)


class TimeOrderedIdField(models.UUIDField):
    """Set to a new id from `portal.ids` on insert, unless the caller has set it."""

    def pre_save(self, model_instance: models.Model, add: bool) -> Any:
        if add and getattr(model_instance, self.attname) is None:
            setattr(model_instance, self.attname, generate_id())
        return super().pre_save(model_instance, add)
