"""Times a PyTorch job's start for `benches/run torch`, and prints the times as JSON.

The arguments are the address of the first host, and each rank's network namespace. Ranks are forked once PyTorch is
imported, and find the store up, as under torchrun. With the switch on, the last rank is then killed.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from typing import IO, NamedTuple

import torch.distributed as dist

ADDRESS, *HOSTS = sys.argv[1:]
RUNS = 7


class Child(NamedTuple):
    pid: int
    output: IO[str]

    def wait_for(self, start: str) -> str:
        return next(line for line in self.output if line.startswith(start))


def fork(host: str, work: Callable[..., None], *args: object) -> Child:
    """Runs `work` on a host, in a process that then waits to be killed."""
    reader, writer = os.pipe()
    if pid := os.fork():
        os.close(writer)
        return Child(pid, open(reader))
    try:
        os.dup2(writer, 1)
        os.dup2(writer, 2)
        os.setns(os.open(host, os.O_RDONLY))
        work(*args)
    finally:
        os._exit(1)


def say_and_stay(text: str) -> None:
    print(text, flush=True)
    signal.pause()


def serve(port: int) -> None:
    _store = dist.TCPStore(ADDRESS, port, is_master=True)
    say_and_stay("serving")


def init(rank: int, gate: int) -> None:
    os.eventfd_read(gate)
    dist.init_process_group("gloo", rank=rank, world_size=len(HOSTS))
    say_and_stay(f"started {time.monotonic()}")


def run_job(port: int) -> dict[str, float]:
    os.environ.update(MASTER_ADDR=ADDRESS, MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    agent = fork(HOSTS[0], serve, port)
    agent.wait_for("serving")
    gate = os.eventfd(0, os.EFD_SEMAPHORE)
    ranks = [fork(host, init, rank, gate) for rank, host in enumerate(HOSTS)]
    start = time.monotonic()
    os.eventfd_write(gate, len(ranks))
    times = {"init": max(float(rank.wait_for("started").split()[1]) for rank in ranks) - start}
    if "RANKWIRE_TORCH" in os.environ:
        start = time.monotonic()
        os.kill(ranks[-1].pid, signal.SIGKILL)
        for rank in ranks[:-1]:
            rank.wait_for(f"rankwire: rank {len(ranks) - 1} ")
        times["named"] = time.monotonic() - start
    for child in *ranks, agent:
        os.kill(child.pid, signal.SIGKILL)
        os.waitpid(child.pid, 0)
    return times


def time_imports() -> float:
    """Every rank imports PyTorch at once, on the same cores that they then start on."""
    start = time.monotonic()
    words = [sys.executable, "-c", "import os, torch.distributed; os._exit(0)"]
    assert not any([process.wait() for process in [subprocess.Popen(words) for _ in HOSTS]])
    return time.monotonic() - start


def main() -> None:
    print(json.dumps({"import": time_imports()}), flush=True)
    for run in range(RUNS):
        print(json.dumps(run_job(29500 + run)), flush=True)


if __name__ == "__main__":
    main()
