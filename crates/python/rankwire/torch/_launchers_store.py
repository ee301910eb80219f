"""The store that a launcher provides, or that rank 0 serves at MASTER_PORT: where ranks can meet with no key."""

import ipaddress
import os
import socket
import struct
import time
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from _rankwire_autoload import AGENTS_VARIABLE

from .. import _native
from ._roll_call import RollCall
from ._store import Store

_PASSED_KEY = "rankwire/passed"
_PEEK_SECONDS = 5
# From TCPStore's wire: the number that a client starts with, and two opcodes.
_MAGIC, _VALIDATE, _COMPARE_SET = 0x3C85F7CE, 0, 2
_ABSENT = b"?"


class Address(NamedTuple):
    host: str
    port: int


class Invitation(NamedTuple):
    id: bytes
    round: int
    """Above 1, an earlier attempt or process group has left its keys in the store."""


# By address and name, the key and the value of the last roll call that this process has answered.
_last_rounds: dict[tuple[Address, str], tuple[str, bytes]] = {}


class LaunchersStore:
    """A connection to the store for `address`. Rank 0 serves it, unless torchrun's agents do."""

    def __init__(
        self,
        address: Address,
        rank: int,
        size: int,
        timeout: timedelta | None,
        name: str = "",
        *,
        may_serve: bool = True,
        use_libuv: bool = True,
    ) -> None:
        self._address, self._rank, self._size, self._timeout, self._name = address, rank, size, timeout, name
        self.agents_prefix: str | None = None
        """With `--rdzv-backend=rankwire`, where this attempt's keys belong in the agents' store."""
        self.store: dist.Store
        if root := agents_root(address):
            self.agents_prefix = f"workers/{os.environ.get('TORCHELASTIC_RUN_ID')}/{address.port}"
            self._host, self.store = root, Store.connect(root=root, timeout=timeout)
        else:
            self._host, self.store = address.host, self._open_tcpstore(may_serve, use_libuv)

    def call_roll(self, *, expect_outsiders: bool) -> Invitation:
        """Waits for every rank. It raises `Outsiders` only if they are expected."""
        prefix = f"{self.agents_prefix or ''}rankwire/{self._name}/"
        roll_call = RollCall(self.store, prefix, self._rank, self._size)
        has_outsiders = self._has_outsiders if expect_outsiders and not self.agents_prefix else None
        id = roll_call.run(self._invite, self._timeout, has_outsiders)
        assert roll_call.round
        _last_rounds[self._address, self._name] = roll_call.round_key, roll_call.round.encode().encode()
        return Invitation(id, roll_call.round.number)

    def _invite(self) -> bytes:
        if self._size == 1:
            return b""
        host = None if is_one_host(self._address.host, self._size) else self._host
        return _native.Job.invite(host, timeout=self._timeout)

    def _open_tcpstore(self, may_serve: bool, use_libuv: bool) -> dist.Store:
        # With no world size it is not counted as a worker. PyTorch's own store shares a multi-tenant server.
        timeout, started = self._timeout or timedelta(days=20), time.monotonic()
        if may_serve and self._rank == 0 and not agent_serves():
            return dist.TCPStore(*self._address, None, True, timeout, False, multi_tenant=True, use_libuv=use_libuv)
        self._wait_out_last_server(started + timeout.total_seconds())
        try:
            return dist.TCPStore(*self._address, None, False, timeout, False)
        except dist.DistError as error:
            note = "the store that its host should serve at {}:{} cannot be reached".format(*self._address)
            waited = timedelta(seconds=time.monotonic() - started)
            raise _native.missing_ranks([0], self._size, waited, note) from error

    def _wait_out_last_server(self, deadline: float) -> None:
        """A rank 0 that has yet to destroy its last process group still serves a store that is about to end."""
        last = _last_rounds.get((self._address, self._name))
        if not last or agent_serves():
            return
        (key, value), started = last, time.monotonic()
        while (now := time.monotonic()) < deadline:
            if _peek(self._address, b"/" + key.encode()) != value:
                return
            time.sleep(min(max((now - started) / 10, 0.005), 1))

    def _has_outsiders(self) -> bool:
        """Whether PyTorch has counted more workers than have come by way of rankwire."""
        counted = _peek(self._address, b"init/")
        if not counted.isdigit():
            return False
        known = self.store.add(_PASSED_KEY, 0)
        # The agents of a static torchrun are counted too. Only they put their roles in the workers' store.
        roles = f"{os.environ.get('TORCHELASTIC_RUN_ID')}/torchelastic/role_info/0"
        if agent_serves() and (self.store.check([roles]) or "TORCH_ELASTIC_WORKER_IDENTICAL" in os.environ):
            known += int(os.environ.get("GROUP_WORLD_SIZE", 0))
        return int(counted) > known


def count_as_ours(store: dist.Store) -> None:
    """Notes that a worker which PyTorch counts in `store` is no outsider."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    store.add(_PASSED_KEY, 1)


def agent_serves() -> bool:
    """Whether torchrun's agent has a TCPStore up at MASTER_ADDR and MASTER_PORT."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def agents_root(address: Address) -> str | None:
    """Where the store of `--rdzv-backend=rankwire` is, if `address` is the one that its agents gave this worker."""
    root = os.environ.get(AGENTS_VARIABLE)
    if not root or str(address.port) != os.environ.get("MASTER_PORT"):
        return None
    # A worker may start a job of its own on its host, with new variables.
    is_workers_own = _is_loopback(address.host) and not _is_loopback(root.rpartition(":")[0].strip("[]"))
    return None if is_workers_own else root


def is_one_host(host: str, size: int) -> bool:
    """Whether the launcher, or a store on loopback, shows that all ranks are on this host."""
    sizes = {os.environ.get(name) for name in ("LOCAL_WORLD_SIZE", "WORLD_SIZE")}
    return size == 1 or _is_loopback(host) or sizes == {str(size)}


def _is_loopback(host: str) -> bool:
    ip = literal(host)
    return ip.is_loopback if ip else host == "localhost"


def literal(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _peek(address: Address, key: bytes) -> bytes:
    """The short value of a key in a TCPStore, or nothing.

    PyTorch's client cannot name the key that counts workers, and prints a stack trace when its server goes away.
    """
    # This compare-set changes nothing. A get of a missing key would stop a server that does not use libuv.
    fields = b"".join(struct.pack("=Q", len(field)) + field for field in (key, _ABSENT, _ABSENT))
    try:
        with socket.create_connection(address, _PEEK_SECONDS) as connection, connection.makefile("rb") as reply:
            connection.sendall(struct.pack("=BIB", _VALIDATE, _MAGIC, _COMPARE_SET) + fields)
            (length,) = struct.unpack("=Q", reply.read(8))
            return reply.read(min(length, 1024)).removeprefix(_ABSENT)
    except (OSError, struct.error):
        return b""
