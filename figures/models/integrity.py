"""Seals, and the Merkle log over them."""

from django.contrib.postgres.fields import ArrayField
from django.db import models


class Seal(models.Model):
    """An HMAC over a set of rows of one history table, chained to the previous seal's digest."""

    number = models.BigIntegerField(primary_key=True)
    sealed_at = models.DateTimeField()
    table = models.TextField()
    columns = ArrayField(models.TextField(), help_text="The sealed columns. A column added later is not hashed.")
    row_ids = ArrayField(models.UUIDField())
    row_count = models.PositiveIntegerField()
    rows_digest = models.TextField()
    key_id = models.TextField(help_text="Identifies the seal key without revealing it.")
    digest = models.TextField(unique=True)

    class Meta:
        ordering = ["-number"]

    def __str__(self) -> str:
        return f"seal {self.number}"


class LogSegment(models.Model):
    """The range of log indexes that one seal covers. Its rows, in id order, are the entries from `start`."""

    seal = models.OneToOneField(Seal, models.PROTECT, primary_key=True, related_name="+")
    start = models.BigIntegerField()
    stop = models.BigIntegerField(unique=True, help_text="The index after its last entry.")
    first_id = models.UUIDField(help_text="The lowest row id. The id ranges of two segments can overlap.")
    last_id = models.UUIDField(db_index=True)

    class Meta:
        db_table = "figures_segment"


class TileRun(models.Model):
    """Consecutive hashes within one tile of the Merkle tree. A tile grows by inserts, so rows are never updated."""

    pk = models.CompositePrimaryKey("level", "start")
    level = models.SmallIntegerField(help_text="Leaves are on level 0. A hash covers 256 hashes of the level below.")
    start = models.BigIntegerField()
    hashes = models.BinaryField()


class TreeHead(models.Model):
    """The size and root hash of the Merkle tree after one append. A checkpoint signs these two values."""

    size = models.BigIntegerField(primary_key=True)
    root = models.BinaryField()
    digest = models.TextField(help_text="An HMAC of `size` and `root` under the seal key.")
