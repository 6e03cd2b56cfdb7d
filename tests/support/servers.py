"""Helpers that run auxiliary servers, such as PgBouncer, and inject PostgreSQL faults."""

import os
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress

from psycopg.conninfo import conninfo_to_dict

from tests.support.processes import find_free_port, wait_until


@contextmanager
def run_server_process(command, port):
    """Run `command` during the block, which starts once `port` accepts connections on loopback."""

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command) as process:
        try:
            wait_until(is_listening, 10)
            yield
        finally:
            process.terminate()


def build_pgbouncer_command(pgbouncer, directory, target, port, user="nobody"):
    """Write a configuration to `directory`, and return the command that runs the `pgbouncer` executable with it.

    It pools connections to the URL `target` in transaction mode, round-robin. Under root, it runs as `user`.
    """
    config = directory / "pgbouncer.ini"
    config.write_text(
        f"[databases]\npooled = {' '.join(f'{name}={value}' for name, value in conninfo_to_dict(target).items())}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
        "pool_mode = transaction\ndefault_pool_size = 5\nserver_round_robin = 1\n"
    )
    return [pgbouncer, "-q", *(["-u", user] if os.geteuid() == 0 else []), config]


def get_pgbouncer_url(port):
    return f"postgresql://portal@127.0.0.1:{port}/pooled"


@contextmanager
def run_pgbouncer(pgbouncer, directory, target):
    """Run PgBouncer in front of the database URL `target`, and yield the pooled URL."""
    port = find_free_port()
    with run_server_process(build_pgbouncer_command(pgbouncer, directory, target, port), port):
        yield get_pgbouncer_url(port)


def get_postmaster_pid(cluster):
    return int((cluster.cluster_directory / "postmaster.pid").read_text().split()[0])


def kill_postgres(cluster):
    os.kill(get_postmaster_pid(cluster), signal.SIGKILL)


@contextmanager
def pause_postgres(cluster):
    """Suspend the postmaster of `cluster` and its children with SIGSTOP during the block."""
    pids = [get_postmaster_pid(cluster)]
    os.kill(pids[0], signal.SIGSTOP)
    try:
        pids += map(int, subprocess.run(["pgrep", "-P", str(pids[0])], capture_output=True).stdout.split())
        _send_signal(pids, signal.SIGSTOP)
        yield
    finally:
        _send_signal(pids, signal.SIGCONT)


def _send_signal(pids, signal_number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal_number)


@contextmanager
def lock_table(node, table, mode="ACCESS EXCLUSIVE"):
    """Lock `table` during the block, and yield a function that counts the statements that are waiting for it."""
    with node.connect_database() as database, database.transaction():
        database.execute(f"LOCK {table} IN {mode} MODE")
        waiters_query = f"SELECT FROM pg_locks WHERE NOT granted AND relation = '{table}'::regclass"
        yield lambda: database.execute(waiters_query).rowcount
