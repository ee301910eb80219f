"""One of the two Python ranks of `benches/run python`. src/bin/python/twin.rs is the same in Rust.

It reads lines of `CALL BYTES COUNT`, and answers each with the seconds that COUNT such calls took.
"""

import sys
import time
from collections.abc import Callable
from datetime import timedelta

import rankwire
from rankwire._native import Store

TIMEOUT = timedelta(minutes=1)


def prepare(group: rankwire.Group, store: Store, name: str, size: int) -> Callable[[], object]:
    """The call, with its buffers made."""
    rank, peer = group.rank, 1 - group.rank
    data, one, two = b"x" * size, bytearray(b"x" * size), bytearray(b"x" * 2 * size)

    def exchange(receive: Callable[[], object]) -> Callable[[], object]:
        def there_and_back() -> None:
            if rank == 0:
                group.send(data, peer)
            receive()
            if rank == 1:
                group.send(data, peer)

        return there_and_back

    def set_and_get() -> None:
        store.set("key", data, TIMEOUT)
        store.get("key", TIMEOUT)

    calls: dict[str, Callable[[], object]] = {
        "select_interface": rankwire.select_interface,
        "join, close": lambda: rankwire.Group.join(rank, 2).close(),
        "split, close": lambda: group.split(0).close(),
        "barrier": group.barrier,
        "broadcast_into": lambda: group.broadcast_into(one),
        "broadcast": lambda: group.broadcast(data),
        "allgather_into": lambda: group.allgather_into(two),
        "allgather": lambda: group.allgather(data),
        "alltoall_into": lambda: group.alltoall_into(two),
        "send, recv_into": exchange(lambda: group.recv_into(one, peer)),
        "send, recv": exchange(lambda: group.recv(peer)),
        "store: set, get": set_and_get,
        "store: add": lambda: store.add("count", 1, TIMEOUT),
    }
    return calls[name]


def main() -> None:
    with rankwire.Group.join(int(sys.argv[1]), 2) as group:
        store = Store(group)
        for line in sys.stdin:
            name, size, count = line.rsplit(maxsplit=2)
            call = prepare(group, store, name, int(size))
            group.barrier()
            start = time.perf_counter()
            for _ in range(int(count)):
                call()
            group.barrier()
            print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main()
