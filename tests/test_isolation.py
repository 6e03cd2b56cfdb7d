"""Transactions behave the same in tests that are rolled back as in tests that commit."""

from contextlib import nullcontext

import pytest
from django.db import DataError, IntegrityError, transaction

from portal.db.connections import use_repeatable_read
from portal.db.schema import MIGRATION_LOCK
from tests.support.databases import execute_sql, rollback_changes


@pytest.fixture(
    autouse=True,
    params=[
        pytest.param("rollback", marks=pytest.mark.django_db),
        pytest.param("commit", marks=pytest.mark.django_db(transaction=True)),
    ],
)
def create_table(isolate_database):
    """Create the table that the tests use. This fails if an earlier test's table was not removed."""
    execute_sql("CREATE TABLE numbers (value int UNIQUE DEFERRABLE INITIALLY DEFERRED)")


def get_values():
    return [value for (value,) in execute_sql("SELECT value FROM numbers ORDER BY value")]


def test_failed_statement_keeps_earlier_commits():
    execute_sql("INSERT INTO numbers VALUES (1)")
    with pytest.raises(DataError):
        execute_sql("SELECT 1 / 0")
    assert get_values() == [1]


@pytest.mark.parametrize("make_context", [nullcontext, transaction.atomic], ids=["autocommit", "atomic"])
def test_deferred_constraint_is_checked_at_commit(make_context):
    with pytest.raises(IntegrityError), make_context():
        execute_sql("INSERT INTO numbers VALUES (1), (1)")
    assert get_values() == []


def test_deferred_constraint_is_not_checked_before_commit():
    with transaction.atomic():
        execute_sql("INSERT INTO numbers VALUES (2), (2)")
        execute_sql("DELETE FROM numbers")
    assert get_values() == []


def test_on_commit_callback_runs_at_commit():
    calls = []
    with transaction.atomic():
        transaction.on_commit(lambda: calls.append("callback"))
        assert calls == []
    assert calls == ["callback"]


def test_advisory_lock_requires_atomic_block():
    with pytest.raises(AssertionError, match="Outside a transaction"):
        MIGRATION_LOCK.acquire()


def test_repeatable_read_is_read_only_until_it_ends():
    with use_repeatable_read():
        assert execute_sql("SHOW transaction_read_only") == [("on",)]
    assert execute_sql("SHOW transaction_read_only") == [("off",)]


def test_rollback_changes_restores_rows():
    execute_sql("INSERT INTO numbers VALUES (1)")
    with rollback_changes():
        execute_sql("INSERT INTO numbers VALUES (2)")
    assert get_values() == [1]
