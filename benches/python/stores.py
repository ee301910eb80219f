"""Times rankwire's store and PyTorch's TCPStore for `benches/run tcpstore`, and prints the medians as JSON.

The arguments are the address of the first host, the port of a bare barrier there, how many clients to start, and each
host's network namespace. Every client is a process, forked once PyTorch is imported.
"""

import functools
import json
import multiprocessing
import os
import random
import socket
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch.distributed as dist

import rankwire.torch

ADDRESS, BARE_PORT, CLIENTS, *HOSTS = sys.argv[1:]
THEIR_PORT, OUR_ROOT = 29500, f"{ADDRESS}:29400"
STORES = "TCPStore", "rankwire"
RUNS = 7
PAIRS = {64: 2000, 64 << 10: 500, 1 << 20: 30}
# Long enough for the others to finish, so that one rank's report takes no processor from them.
QUIET = 0.2


class Way(NamedTuple):
    """How the clients meet."""

    through_init_method: bool
    server_is_up: bool


class Rank:
    """A process on a host, which runs the functions that it is sent. They keep its stores in `stores`."""

    def __init__(self, host: str) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        multiprocessing.get_context("fork").Process(target=self._serve, args=(host, theirs), daemon=True).start()
        theirs.close()

    def start(self, function: Callable[..., Any], *args: object) -> None:
        self._pipe.send((function, args))

    def result(self) -> Any:
        return self._pipe.recv()

    def call(self, function: Callable[..., Any], *args: object) -> Any:
        self.start(function, *args)
        return self.result()

    @staticmethod
    def _serve(host: str, pipe: Connection) -> None:
        os.setns(os.open(host, os.O_RDONLY))
        while True:
            function, args = pipe.recv()
            pipe.send(function(*args))


class BareClient:
    """One round trip to learn who has answered, as both stores make, and one for the barrier."""

    def __init__(self) -> None:
        self._socket = socket.socket()
        self._socket.connect((ADDRESS, int(BARE_PORT)))
        self._ask(b"h")

    def barrier(self, _key: str, _size: int) -> None:
        self._ask(b"b")

    def close(self) -> None:
        self._socket.close()

    def _ask(self, request: bytes) -> None:
        self._socket.send(request)
        assert self._socket.recv(1) == request


stores: dict[str, Any] = {}
gate = os.eventfd(0, os.EFD_SEMAPHORE)


def open_store(kind: str, way: Way, rank: int, size: int) -> Any:
    if kind == "bare":
        return BareClient()
    if way.through_init_method:
        url = f"tcp://{ADDRESS}:{THEIR_PORT}" if kind == "TCPStore" else f"rankwire://{OUR_ROOT}"
        return next(dist.rendezvous(url, rank, size))[0]
    if kind == "TCPStore":
        return dist.TCPStore(ADDRESS, THEIR_PORT, is_master=rank == 0, wait_for_workers=False)
    return (rankwire.torch.Store.connect if rank else rankwire.torch.Store.serve)(root=OUR_ROOT)


def get_ready(kind: str, way: Way, rank: int, size: int) -> None:
    """Does what is not on the clock. torchrun's agent serves a TCPStore, and `rankwire://` has no such head start."""
    if way.through_init_method:
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = str(way.server_is_up)
        if way.server_is_up and rank == 0 and kind == "TCPStore":
            stores["agent"] = open_store(kind, Way(False, True), rank, size)
    elif way.server_is_up and rank == 0 and kind != "bare":
        stores[kind] = open_store(kind, way, rank, size)


def connect(kind: str, way: Way, rank: int, size: int) -> tuple[float, float]:
    """Connects and passes a barrier, once the gate opens. Returns when that began and ended."""
    os.eventfd_read(gate)
    start = time.monotonic()
    if kind not in stores:
        stores[kind] = open_store(kind, way, rank, size)
    stores[kind].barrier("start", size)
    end = time.monotonic()
    time.sleep(QUIET)
    return start, end


def close(kind: str) -> None:
    store = stores.pop(kind)
    if kind != "TCPStore":
        store.close()
    stores.pop("agent", None)


def set_and_get(kind: str, size: int, through_cpp: bool) -> float:
    store, value = stores[kind], b"x" * size
    if through_cpp:
        store = dist.PrefixStore("prefix", store)
    start = time.monotonic()
    for _ in range(PAIRS[size]):
        store.set("key", value)
        store.get("key")
    return (time.monotonic() - start) / PAIRS[size]


def meet(ranks: list[Rank], kind: str, way: Way, seed: int = 0) -> float:
    """The time from the first rank's start to the last rank's end. A launcher starts them in no order."""
    for number, rank in enumerate(ranks):
        rank.call(get_ready, kind, way, number, len(ranks))
    for number in random.Random(seed).sample(range(len(ranks)), len(ranks)):
        ranks[number].start(connect, kind, way, number, len(ranks))
    time.sleep(QUIET)
    os.eventfd_write(gate, len(ranks))
    starts, ends = zip(*[rank.result() for rank in ranks], strict=True)
    return float(max(ends) - min(starts))


def part(ranks: list[Rank], kind: str) -> None:
    for rank in reversed(ranks):
        rank.call(close, kind)


def in_turn(case: str, kinds: Sequence[str], sample: Callable[[str, int], float], **labels: object) -> None:
    """Prints the median of each kind. The first round warms up."""
    rounds = [{kind: sample(kind, number) for kind in kinds} for number in range(1 + RUNS)]
    medians = {kind: statistics.median(round[kind] for round in rounds[1:]) for kind in kinds}
    print(json.dumps({"case": case, **labels, **medians}), flush=True)


def time_pairs(server: Rank, client: Rank, where: str) -> None:
    for kind in STORES:
        meet([server, client], kind, Way(through_init_method=True, server_is_up=False))
    for size in PAIRS:
        for caller in "Python", "C++":

            def sample(kind: str, _round: int, size: int = size, caller: str = caller) -> float:
                return float(client.call(set_and_get, kind, size, caller == "C++"))

            in_turn("pair", STORES, sample, where=where, bytes=size, caller=caller)
    for kind in STORES:
        part([server, client], kind)


def main() -> None:
    count = int(CLIENTS)
    ranks = [Rank(HOSTS[number * len(HOSTS) // count]) for number in range(count)]
    time_pairs(ranks[0], ranks[1], "the server's host")
    time_pairs(ranks[0], ranks[-1], "another host")

    def sample(way: Way, kind: str, round: int) -> float:
        seconds = meet(ranks, kind, way, round)
        part(ranks, kind)
        return seconds

    for way in (Way(init, up) for up in (False, True) for init in (True, False)):
        through = "tcp:// and rankwire://" if way.through_init_method else "TCPStore and Store.connect"
        server = "is up already" if way.server_is_up else "starts with them"
        in_turn("meet", (*STORES, "bare"), functools.partial(sample, way), through=through, server=server)


if __name__ == "__main__":
    main()
