"""Ranks as threads, and scripts as processes."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import rankwire

SETTINGS = ("RANKWIRE_", "NCCL_", "GLOO_", "MASTER_", "SLURM_", "OMPI_", "PMI", "TORCHELASTIC_", "RANK", "WORLD_SIZE")
for name in [name for name in os.environ if name.startswith(SETTINGS)]:
    del os.environ[name]
os.environ.update(NCCL_CONF_FILE=os.devnull, RANKWIRE_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", RANKWIRE_TIMEOUT="30")
# A job with no key makes a key file there.
HOME = tempfile.TemporaryDirectory()
os.environ["HOME"] = HOME.name
# TCPStore looks up the name of ::ffff:127.0.0.1, and no test may ask a DNS server.
os.environ["RES_OPTIONS"] = "attempts:0"


@pytest.fixture
def free_port():
    """`free_port()` gives a port of 127.0.0.1 that nothing holds."""

    def find():
        with socket.create_server(("127.0.0.1", 0)) as free:
            return free.getsockname()[1]

    return find


@pytest.fixture
def threads():
    """`threads(n, work)` gives `work(rank)` for each rank."""

    def run(count, work):
        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(work, range(count)))

    return run


@pytest.fixture
def job(threads):
    """`job(n, work)` gives `work(group)` for each rank of a new group."""

    def run(size, work, **options):
        id = rankwire.unique_id(**options)

        def rank(number):
            with rankwire.Group.from_id(id, number, size, **options) as group:
                return work(group)

        return threads(size, rank)

    return run


class Script(subprocess.Popen):
    def __init__(self, code, *args, **env):
        program = [code] if isinstance(code, Path) else ["-c", "import rankwire, sys\n" + code]
        words = [sys.executable, "-u", *program, *map(str, args)]
        pipe = subprocess.PIPE
        # A shell's background job ignores SIGINT, and its children would inherit that.
        words = ["env", "--default-signal=INT", *words]
        super().__init__(words, env=os.environ | env, stdin=pipe, stdout=pipe, stderr=pipe, text=True, process_group=0)

    def finish(self, status=0):
        """What it printed and logged."""
        out, err = self.communicate(timeout=90)
        assert self.returncode == status, err
        return out, err


@pytest.fixture
def script():
    """`script(code, *args, **env)` starts Python on a file, or on `code` with rankwire and sys imported."""
    started = []

    def start(*args, **env):
        started.append(Script(*args, **env))
        return started[-1]

    yield start
    for process in started:
        with process, contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
