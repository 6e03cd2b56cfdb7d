"""The entry point of `figure-portal` and `manage.py`. Expected errors are printed as one line, without a traceback."""

import gc
import os
import sys
from contextlib import nullcontext
from importlib import metadata

import django
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured, ValidationError
from django.core.management import CommandError, ManagementUtility, get_commands, load_command_class
from django.db import DatabaseError, InterfaceError

from portal.cli.base import PortalCommand
from portal.db.connections import ensure_database_running
from portal.db.schema import lock_migrations
from portal.utils.process import register_stop_handler
from portal.utils.text import escape_unprintable

ERROR_EXIT_CODE = 2
# Django and third-party commands that need no database.
COMMANDS_WITHOUT_DATABASE = {"check", "collectstatic", "diffsettings", "findstatic", "spectacular"}
# Disabled Django commands, each with the end of its error message.
DISABLED_COMMANDS = {
    **dict.fromkeys(
        ["changepassword", "createsuperuser", "flush", "loaddata"],
        "would leave no audit trail. See --help for create_user and reset_password.",
    ),
    **dict.fromkeys(
        ["runserver", "testserver"], "would bypass the gateway's request checks. Use serve, or `make dev`."
    ),
}


class PortalManagementUtility(ManagementUtility):
    """Lists only the portal's own commands in `--help`, sorted by `help_order`."""

    def main_help_text(self, commands_only: bool = False) -> str:
        if commands_only:
            return super().main_help_text(commands_only)
        commands = [(name, command) for name in get_commands() if (command := _load_portal_command(name))]
        commands.sort(key=lambda pair: (pair[1].help_order, pair[0]))
        return "\n".join(
            [
                f"usage: {self.prog_name} COMMAND [--help]\n",
                *(f"  {name:16}{command.help}" for name, command in commands),
                f"\nDjango's own commands work too: see `{self.prog_name} help --commands`.",
            ]
        )


def _load_portal_command(name: str) -> PortalCommand | None:
    """Return the command called `name` if it is a `PortalCommand`, else `None`."""
    command = load_command_class(get_commands()[name], name)
    return command if isinstance(command, PortalCommand) else None


def _get_version() -> str:
    try:
        return f"figure-portal {metadata.version('figure-portal')}"
    except metadata.PackageNotFoundError:
        return "figure-portal, from a checkout"


def _load_settings() -> None:
    """Import the settings module. Raise `CommandError` if it is missing or does not install the portal."""
    module_name = os.environ.setdefault("DJANGO_SETTINGS_MODULE", "portal.settings")
    try:
        installed_apps = settings.INSTALLED_APPS
    except ModuleNotFoundError as error:
        raise CommandError(f"DJANGO_SETTINGS_MODULE={module_name} can't be imported: {error}.") from None
    if "portal" not in installed_apps:
        raise CommandError(
            f"DJANGO_SETTINGS_MODULE={module_name} does not install the portal. "
            "Unset it, or start that module with `from portal.settings import *`."
        )


def _set_up_django() -> None:
    """Set up Django with garbage collection off. Loaded objects live until exit, so traversing them wastes time."""
    gc.disable()
    _load_settings()
    django.setup()
    gc.freeze()
    gc.enable()


def _run_command(command: str) -> None:
    if command in ("--version", "version"):
        print(_get_version())
        return
    if command in DISABLED_COMMANDS:
        raise CommandError(f"{command} {DISABLED_COMMANDS[command]}")
    _set_up_django()
    # The portal's own commands start the database themselves, if they use it.
    needs_database = command in get_commands().keys() - COMMANDS_WITHOUT_DATABASE and not _load_portal_command(command)
    with (
        ensure_database_running() if needs_database else nullcontext(),
        lock_migrations() if command == "migrate" else nullcontext(),
    ):
        PortalManagementUtility().execute()


def _format_error(error: Exception) -> str:
    """Return a one-line message for an expected error."""
    match error:
        case ValidationError():
            return " ".join(error.messages)
        case DatabaseError() | InterfaceError():
            return f"The database can't be used: {str(error).splitlines()[0]}"  # Later lines can quote a row.
        case UnicodeError():
            return "An argument or a setting is not UTF-8 text."
        case OSError(filename=str() | os.PathLike()):
            return f"{error.filename}: {error.strerror}"
    return str(error)


def main() -> None:
    # JSON output is UTF-8 in every locale, and a file name may contain undecodable bytes.
    sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    # SystemExit unwinds the context managers, which stop the processes that the command started.
    register_stop_handler(lambda signal_number: sys.exit(128 + signal_number))
    try:
        _run_command(sys.argv[1] if len(sys.argv) > 1 else "help")
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe. Redirect stdout so that the flush at exit does not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(ERROR_EXIT_CODE)
    except (
        CommandError,
        ImproperlyConfigured,
        ValidationError,
        DatabaseError,
        InterfaceError,
        UnicodeError,
        OSError,
    ) as error:
        print(escape_unprintable(_format_error(error)), file=sys.stderr)
        sys.exit(ERROR_EXIT_CODE)
