"""A PostgreSQL cluster of the tests' own, from the system's package."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from tests.support import free_port, wait_until

PASSWORD = "s3cret-of-the-tests"


def find_binaries():
    installed = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    found = installed[-1] if installed else shutil.which("initdb")
    return found and Path(found).resolve().parent


class Cluster:
    """Its commits are synced, as in production. PostgreSQL refuses to run as root, so root runs it as nobody."""

    def __init__(self, under=None):
        self.binaries = find_binaries()
        self.folder = Path(tempfile.mkdtemp(prefix="skillpurse-postgres-", dir=under))
        self.port = free_port()
        self.process = None
        self._numbers = itertools.count()
        self._as_owner = {"cwd": self.folder, "env": {"LC_ALL": "C.UTF-8"}}
        (self.folder / "password").write_text(PASSWORD)
        if os.geteuid() == 0:
            self._as_owner |= {"user": 65534, "group": 65534, "extra_groups": []}
            for path in (self.folder, self.folder / "password"):
                os.chown(path, 65534, 65534)
        options = ["-D", "data", "-U", "purse", "-E", "UTF8", "-A", "password", "--pwfile=password", "--no-sync"]
        subprocess.run([self.binaries / "initdb", *options], check=True, capture_output=True, **self._as_owner)
        self.start()

    def url(self, database="postgres"):
        return f"postgresql://purse:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def sql(self, statement, url=None):
        import psycopg

        with psycopg.connect(url or self.url(), autocommit=True) as db:
            cursor = db.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def new_database(self):
        name = f"store_{next(self._numbers)}"
        self.sql(f"CREATE DATABASE {name}")
        return self.url(name)

    def start(self):
        settings = [
            "listen_addresses=127.0.0.1",
            "unix_socket_directories=",
            "shared_buffers=32MB",
            "max_connections=200",
        ]
        command = [self.binaries / "postgres", "-D", "data", "-p", str(self.port), *(f"--{one}" for one in settings)]

        def answers():
            import psycopg

            # After a crash it won't start until the last of the old processes is gone.
            if self.process is None or self.process.poll() is not None:
                with open(self.folder / "log", "ab") as log:
                    self.process = subprocess.Popen(command, stdout=log, stderr=log, **self._as_owner)
            with contextlib.suppress(psycopg.OperationalError):
                return self.sql("SELECT 1")
            return None

        wait_until(answers)

    def send_to_all(self, number):
        """Signal the postmaster and each of its children."""
        pid = self.process.pid
        os.kill(pid, signal.SIGSTOP)  # so that it starts no more of them
        for target in (*map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()), pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(target, number)

    def crash(self):
        self.send_to_all(signal.SIGKILL)
        self.process.wait()

    def stop(self, number=signal.SIGINT):
        self.process.send_signal(number)
        self.process.wait()

    def restart(self):
        self.stop()
        self.start()

    def close(self):
        self.stop(signal.SIGQUIT)
        shutil.rmtree(self.folder, ignore_errors=True)
