"""The key-value store as a `torch.distributed.Store`, and how long it lives."""

import atexit
import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import ParamSpec, Self, TypeVar, Unpack

import torch.distributed as dist
from torch.distributed import distributed_c10d

from .. import _native
from .._diagnosis import Error, abort_reason
from .._options import Options

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Text = str | bytes

# How long a server goes on, at exit, for clients that are a little behind.
_LINGER = timedelta(seconds=5)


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


class Store(dist.Store):
    """A store for the ranks of a group, or from `serve` and `connect` for any processes.

    PyTorch's C++ side does not keep it alive: hold a reference while anything but the default process group uses it.
    """

    __module__ = "rankwire.torch"

    timeout: timedelta
    """The base class's, which C++ sets without telling us."""

    @raises_store_error
    def __init__(self, group: _native.Group) -> None:
        """A store that the group's rank 0 serves. Every rank makes one, and it takes the group over."""
        self._start(_native.Store(group), group)

    @classmethod
    @raises_store_error
    def serve(cls, **options: Unpack[Options]) -> Self:
        """Serves a new store at `root`, as `TCPStore(is_master=True)` does, to whoever has the job's key."""
        store = cls.__new__(cls)._start(_native.Store.serve(**options), None)
        _groupless[store] = True
        return store

    @classmethod
    @raises_store_error
    def connect(cls, **options: Unpack[Options]) -> Self:
        """Connects to the store that is served at `root`, or will be within the timeout."""
        store = cls.__new__(cls)._start(_native.Store.connect(**options), None)
        _groupless[store] = False
        return store

    def _start(self, store: _native.Store, group: _native.Group | None) -> Self:
        super().__init__()
        self._store, self._group = store, group
        self._clones: list[Store] = []
        self.set_timeout(store.timeout)
        return self

    def __del__(self) -> None:
        """Lives on for as long as the default process group, if that uses it."""
        world = None if sys.is_finalizing() else dist.group.WORLD
        store = world and distributed_c10d._get_default_store()
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        if world and store is self:
            _in_use[world] = self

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
            raise dist.QueueEmptyError(f"the queue {key!r} is empty")
        return value

    @raises_store_error
    def queue_len(self, key: _Text) -> int:
        return self._store.queue_len(key, self.timeout)

    # The names that PyTorch's C++ side looks for.
    deleteKey, getNumKeys = delete_key, num_keys

    def has_extended_api(self) -> bool:
        return True

    def clone(self) -> "Store":
        """The same store, with a timeout of its own. Threads need no clone."""
        clone = Store.__new__(Store)._start(self._store, self._group)
        clone.set_timeout(self.timeout)
        # C++ may be the caller, and would not keep it alive.
        self._clones.append(clone)
        return clone

    @raises_store_error
    def close(self, linger: float | timedelta = _LINGER) -> None:
        """Closes the store and its group. The server first waits for its clients to close, for at most `linger`."""
        with self._group or contextlib.nullcontext():
            self._store.close(linger if isinstance(linger, timedelta) else timedelta(seconds=linger))


# Every store that has no group, and whether it is the server.
_groupless: weakref.WeakKeyDictionary[Store, bool] = weakref.WeakKeyDictionary()
# A store that only the default process group refers to.
_in_use: weakref.WeakKeyDictionary[dist.ProcessGroup, Store] = weakref.WeakKeyDictionary()


def close_at_exit(stores: Iterable[Store]) -> None:
    """Closes `stores`. If an exception has ended the program, their groups learn of it, and no server lingers."""
    # An interactive session keeps its last exception, though that did not end it.
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    reason = uncaught and abort_reason(uncaught)
    for store in stores:
        with contextlib.suppress(Error):
            if reason and store._group:
                store._group.abort(reason)
            store.close(timedelta() if reason else _LINGER)


@atexit.register
def _close_groupless() -> None:
    # Servers go last, or they would wait for this process's own clients.
    close_at_exit(sorted(_groupless, key=_groupless.__getitem__))
