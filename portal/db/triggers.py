"""Migration operations that create triggers. Released migrations call these, so their SQL must not change."""

from django.db.migrations import RunSQL


def build_statement_guard_trigger(table: str, statements: str) -> RunSQL:
    """Reject `statements`, such as `DELETE OR TRUNCATE`, on `table`."""
    return RunSQL(
        f"CREATE TRIGGER keep_history BEFORE {statements} ON {table} "
        "FOR EACH STATEMENT EXECUTE FUNCTION portal_refuse()",
        f"DROP TRIGGER keep_history ON {table}",
    )


def build_no_delete_trigger(table: str) -> RunSQL:
    return build_statement_guard_trigger(table, "DELETE OR TRUNCATE")


def build_append_only_trigger(table: str) -> RunSQL:
    return build_statement_guard_trigger(table, "UPDATE OR DELETE OR TRUNCATE")


def build_update_guard_trigger(table: str, name: str, condition: str) -> RunSQL:
    """Reject an update of `table` if the SQL `condition` on OLD and NEW is true. The trigger is `keep_<name>`."""
    return RunSQL(
        f"CREATE TRIGGER keep_{name} BEFORE UPDATE ON {table} FOR EACH ROW "
        f"WHEN ({condition}) EXECUTE FUNCTION portal_refuse()",
        f"DROP TRIGGER keep_{name} ON {table}",
    )


def build_immutable_column_trigger(table: str, column: str) -> RunSQL:
    return build_update_guard_trigger(table, column, f"OLD.{column} <> NEW.{column}")


def build_seal_queue_trigger(table: str) -> RunSQL:
    """Queue the ids of rows inserted into `table` for sealing."""
    return RunSQL(
        f"CREATE TRIGGER queue_for_sealing AFTER INSERT ON {table} REFERENCING NEW TABLE AS added "
        "FOR EACH STATEMENT EXECUTE FUNCTION portal_queue_for_sealing()",
        f"DROP TRIGGER queue_for_sealing ON {table}",
    )
