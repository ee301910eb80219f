"""Times rankwire's store and PyTorch's TCPStore for `benches/run tcpstore`, and prints the medians as JSON.

The arguments are the address of the first host, and each host's network namespace. Every client is a process, forked
once PyTorch is imported. WAYS says what is on the clock as they meet.
"""

import functools
import json
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch.distributed as dist

import rankwire.torch

ADDRESS, *HOSTS = sys.argv[1:]
RUNS = 5
INIT_METHODS = "tcp:// and rankwire://, from nothing"
SERVER_UP = "a running TCPStore, and rankwire from nothing"
BOTH_UP = "a running TCPStore, and a joined group"
WAYS = INIT_METHODS, SERVER_UP, BOTH_UP
CLIENTS = 256
PAIRS = {64: 2000, 1 << 20: 30}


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


stores: dict[str, Any] = {}


def get_ready(kind: str, way: str, rank: int, size: int) -> None:
    """Does what is not on the clock."""
    if kind == "TCPStore" and way != INIT_METHODS and rank == 0:
        stores[kind] = dist.TCPStore(ADDRESS, 29500, is_master=True, wait_for_workers=False)
    elif kind == "rankwire" and way == BOTH_UP:
        stores["group"] = rankwire.Group.join(rank, size, root=f"{ADDRESS}:29400")


def connect(kind: str, way: str, rank: int, size: int) -> tuple[float, float]:
    """Connects and passes a barrier. Returns when that began and ended."""
    start = time.monotonic()
    if kind == "rankwire" and way == BOTH_UP:
        stores[kind] = rankwire.torch.Store(stores.pop("group"))
    elif kind == "rankwire":
        stores[kind], _, _ = next(dist.rendezvous(f"rankwire://{ADDRESS}:29400", rank, size))
    elif way == INIT_METHODS:
        stores[kind], _, _ = next(dist.rendezvous(f"tcp://{ADDRESS}:29500", rank, size))
    elif rank:
        stores[kind] = dist.TCPStore(ADDRESS, 29500, wait_for_workers=False)
    stores[kind].barrier("start", size)
    return start, time.monotonic()


def close(kind: str) -> None:
    store = stores.pop(kind)
    if kind == "rankwire":
        store.close()


def set_and_get(kind: str, size: int, through_cpp: bool) -> float:
    store, value = stores[kind], b"x" * size
    if through_cpp:
        store = dist.PrefixStore("prefix", store)
    start = time.monotonic()
    for _ in range(PAIRS[size]):
        store.set("key", value)
        store.get("key")
    return (time.monotonic() - start) / PAIRS[size]


def meet(ranks: list[Rank], kind: str, way: str) -> float:
    """The time from the first rank's start to the last rank's end."""
    for step in get_ready, connect:
        for number, rank in enumerate(ranks):
            rank.start(step, kind, way, number, len(ranks))
        results = [rank.result() for rank in ranks]
    starts, ends = zip(*results, strict=True)
    return float(max(ends) - min(starts))


def part(ranks: list[Rank], kind: str) -> None:
    for rank in reversed(ranks):
        rank.call(close, kind)


def in_turn(case: str, sample: Callable[[str], float], **labels: object) -> None:
    """Prints the median of each kind. The first round warms up."""
    kinds = "TCPStore", "rankwire"
    rounds = [{kind: sample(kind) for kind in kinds} for _ in range(1 + RUNS)]
    medians = {kind: statistics.median(round[kind] for round in rounds[1:]) for kind in kinds}
    print(json.dumps({"case": case, **labels, **medians}), flush=True)


def time_pairs(server: Rank, client: Rank, where: str) -> None:
    for kind in "TCPStore", "rankwire":
        meet([server, client], kind, SERVER_UP)
    for size in PAIRS:
        for caller in "Python", "C++":

            def sample(kind: str, size: int = size, caller: str = caller) -> float:
                return float(client.call(set_and_get, kind, size, caller == "C++"))

            in_turn("pair", sample, where=where, bytes=size, caller=caller)
    for kind in "TCPStore", "rankwire":
        part([server, client], kind)


def main() -> None:
    ranks = [Rank(HOSTS[number * len(HOSTS) // CLIENTS]) for number in range(CLIENTS)]
    time_pairs(ranks[0], ranks[1], "the server's host")
    time_pairs(ranks[0], ranks[-1], "another host")

    def sample(way: str, kind: str) -> float:
        seconds = meet(ranks, kind, way)
        part(ranks, kind)
        return seconds

    for way in WAYS:
        in_turn("meet", functools.partial(sample, way), way=way, clients=CLIENTS, hosts=len(HOSTS))


if __name__ == "__main__":
    main()
