"""The key-value store as a `torch.distributed.Store`, and how long it lives."""

import atexit
import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import NamedTuple, ParamSpec, Self, TypeVar, Unpack

import torch.distributed as dist

from .. import _native
from .._diagnosis import Error, abort_reason
from .._options import Options

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Text = str | bytes
_Group = _native.Group | _native.Job

# How long a server goes on, at exit, for clients that are a little behind.
_LINGER = timedelta(seconds=5)
# What TCPStore is given in place of "no limit", which its waits take for no time at all. It counts in an int.
_LONGEST_WAIT = timedelta(milliseconds=2**31 - 1)


class StoreError(Error, dist.DistStoreError):
    """A `rankwire.Error` that code written for PyTorch's own stores catches too."""

    __module__ = "rankwire.torch"


def raises_store_error(call: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    @functools.wraps(call)
    def translated(*args: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        try:
            return call(*args, **keywords)
        except Error as error:
            raise StoreError(*error.args) from None

    return translated


class Store(dist.TCPStore):
    """A store for the ranks of a group, or from `serve` and `connect` for any processes.

    To PyTorch's C++ side it is a `TCPStore` client of a bridge in this process. Calls from Python bypass the bridge.
    """

    __module__ = "rankwire.torch"

    @raises_store_error
    def __init__(self, group: _native.Group) -> None:
        """A store that the group's rank 0 serves. Every rank makes one, and it takes the group over."""
        _forget_released()
        self._start(_native.Store(group), group)
        _open[self._store] = _Role(serves=group.rank == 0, group=group)

    @classmethod
    @raises_store_error
    def serve(cls, **options: Unpack[Options]) -> Self:
        """Serves a new store at `root`, as `TCPStore(is_master=True)` does, to whoever has the job's key."""
        _forget_released()
        store = cls._around(_native.Store.serve(**options), None)
        _open[store._store] = _Role(serves=True, group=None)
        return store

    @classmethod
    @raises_store_error
    def connect(cls, **options: Unpack[Options]) -> Self:
        """Connects to the store that is served at `root`, or will be within the timeout."""
        _forget_released()
        store = cls._around(_native.Store.connect(**options), None)
        _open[store._store] = _Role(serves=False, group=None)
        return store

    @classmethod
    def _around(cls, store: _native.Store, group: _Group | None) -> Self:
        self = cls.__new__(cls)
        self._start(store, group)
        return self

    def _start(self, store: _native.Store, group: _Group | None) -> None:
        super().__init__(*store.bridge, wait_for_workers=False, timeout=timedelta(seconds=30))
        self._store, self._group = store, group
        self.set_timeout(store.timeout)

    @property
    def timeout(self) -> timedelta:
        """How long a call waits for keys. Zero means for ever."""
        timeout: timedelta = super().timeout  # type: ignore[misc]
        return timedelta() if timeout == _LONGEST_WAIT else timeout

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout or _LONGEST_WAIT)

    @raises_store_error
    def set(self, key: _Text, value: _Text) -> None:
        self._store.set(key, value, self.timeout)

    @raises_store_error
    def get(self, key: _Text) -> bytes:
        return self._store.get(key, self.timeout)

    @raises_store_error
    def add(self, key: _Text, value: int) -> int:
        return self._store.add(key, value, self.timeout)

    @raises_store_error
    def compare_set(self, key: _Text, expected_value: _Text, desired_value: _Text) -> bytes:
        return self._store.compare_set(key, expected_value, desired_value, self.timeout)

    @raises_store_error
    def append(self, key: _Text, value: _Text) -> None:
        self._store.append(key, value, self.timeout)

    @raises_store_error
    def multi_get(self, keys: Sequence[_Text]) -> list[bytes]:
        return self._store.multi_get(keys, self.timeout)

    @raises_store_error
    def multi_set(self, keys: Sequence[_Text], values: Sequence[_Text]) -> None:
        self._store.multi_set(keys, values, self.timeout)

    @raises_store_error
    def check(self, keys: Sequence[_Text]) -> bool:
        return self._store.check(keys, self.timeout)

    @raises_store_error
    def wait(self, keys: Sequence[_Text], timeout: timedelta | None = None) -> None:
        self._store.wait(keys, self.timeout if timeout is None else timeout)

    @raises_store_error
    def barrier(self, key: _Text, world_size: int, timeout: timedelta | None = None) -> None:
        self._store.barrier(key, world_size, self.timeout if timeout is None else timeout)

    @raises_store_error
    def delete_key(self, key: _Text) -> bool:
        return self._store.delete_key(key, self.timeout)

    @raises_store_error
    def num_keys(self) -> int:
        return self._store.num_keys(self.timeout)

    @raises_store_error
    def list_keys(self) -> list[str]:
        return self._store.list_keys(self.timeout)

    @raises_store_error
    def queue_push(self, key: _Text, value: _Text) -> None:
        self._store.queue_push(key, value, self.timeout)

    @raises_store_error
    def queue_pop(self, key: _Text, block: bool = True) -> bytes:
        value = self._store.queue_pop(key, block, self.timeout)
        if value is None:
            # PyTorch 2.5 has no queues, and no error for them.
            raise getattr(dist, "QueueEmptyError", dist.DistStoreError)(f"the queue {key!r} is empty")
        return value

    @raises_store_error
    def queue_len(self, key: _Text) -> int:
        return self._store.queue_len(key, self.timeout)

    def clone(self) -> Self:
        """The same store, with a timeout of its own. Threads need no clone."""
        clone = self._around(self._store, self._group)
        clone.set_timeout(self.timeout)
        return clone

    @raises_store_error
    def close(self, linger: float | timedelta = _LINGER) -> None:
        """Closes the store and its group. The server first waits for its clients to close, for at most `linger`."""
        _close(self._store, self._group, linger if isinstance(linger, timedelta) else timedelta(seconds=linger))


class _Role(NamedTuple):
    serves: bool
    group: _native.Group | None


# The stores to close at exit. Each closes by itself once neither Python nor C++ has a client of it.
_open: dict[_native.Store, _Role] = {}


def _forget_released() -> None:
    """Also waits for the stores that are closing by themselves, since the next one may want the same address."""
    for store in list(_open):
        if store.is_released():
            _open.pop(store, None)


def _close(store: _native.Store, group: _Group | None, linger: timedelta) -> None:
    _open.pop(store, None)
    with contextlib.closing(group) if group else contextlib.nullcontext():
        store.close(linger)


def uncaught_exception() -> BaseException | None:
    """At exit, the exception that has ended the program."""
    # An interactive session keeps its last exception, though that did not end it.
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


@atexit.register
def _close_at_exit() -> None:
    """If an exception has ended the program, the stores' groups learn of it, and no server lingers."""
    uncaught = uncaught_exception()
    reason = uncaught and abort_reason(uncaught)
    # Servers go last, or they would wait for this process's own clients.
    for store, (_, group) in sorted(_open.items(), key=lambda item: item[1].serves):
        with contextlib.suppress(Error):
            if reason and group:
                group.abort(reason)
            _close(store, group, timedelta() if reason else _LINGER)
