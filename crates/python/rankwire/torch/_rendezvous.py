"""The `rankwire://` init method."""

import os
import re
from collections.abc import Iterator
from datetime import timedelta
from urllib.parse import parse_qsl, urlsplit

import torch.distributed as dist
from torch.distributed import constants

from .. import _native
from ._job import Caller, choose_interfaces, find_caller, watch
from ._launchers_store import Address, LaunchersStore, agent_serves, agents_root, is_one_host, literal
from ._store import Store, raises_store_error


def rendezvous(url: str, timeout: timedelta | None = None, **_: object) -> Iterator[tuple[Store, int, int]]:
    """PyTorch's handler for `rankwire://[HOST[:PORT]][?name=NAME]`. It yields the store, the rank and the size."""
    yield _meet(url, timeout, find_caller())


@raises_store_error
def _meet(url: str, timeout: timedelta | None, caller: Caller) -> tuple[Store, int, int]:
    root, name, rank, size = _parse(url)
    if rank is None or size is None:
        launchers_rank, launchers_size = _native.launch()
        rank, size = launchers_rank if rank is None else rank, launchers_size if size is None else size
    # PyTorch passes its default when the caller gave no timeout, and that must not beat the user's setting.
    is_default = timeout is constants.default_pg_timeout or timeout is constants.default_pg_nccl_timeout
    if is_default and os.environ.get("RANKWIRE_TIMEOUT"):
        timeout = None
    job = _join(root, name, rank, size, timeout)
    if nccl_failure := choose_interfaces(job, rank, caller):
        job.close()
        raise nccl_failure
    store = Store._around(job.open_store(), job)
    watch(job, caller, store)
    return store, rank, size


def _join(root: str, name: str, rank: int, size: int, timeout: timedelta | None) -> _native.Job:
    """Where the job could start with `env://`, it meets there too, so it needs no key and no further port."""
    address = None if root else _master_address(rank, size)
    if address:
        settings_timeout, is_arranged = _native.meeting_settings()
        if not is_arranged:
            try:
                launchers = LaunchersStore(address, rank, size, timeout or settings_timeout, name)
            except dist.DistNetworkError:
                # Rank 0 cannot serve, as the script has a store of its own at MASTER_PORT.
                launchers = LaunchersStore(address, rank, size, timeout or settings_timeout, name, may_serve=False)
            return _native.Job(rank, size, launchers.call_roll(expect_outsiders=False).id, timeout=timeout)
    return _native.Job(rank, size, root=root or None, name=f"torch {name}", timeout=timeout)


def _master_address(rank: int, size: int) -> Address | None:
    """MASTER_ADDR and MASTER_PORT, if the ranks may be on several hosts and a store can be reached there."""
    host, port = os.environ.get("MASTER_ADDR", ""), os.environ.get("MASTER_PORT", "")
    if not re.fullmatch("[0-9]{1,5}", port) or not 0 < int(port) < 1 << 16:
        return None
    if not 0 <= rank < size or is_one_host(host, size):
        return None
    address, ip = Address(host, int(port)), literal(host)
    # TCPStore knows neither Slurm's node lists nor which link an address is on.
    suits_tcpstore = not (ip.version == 6 and ip.is_link_local) if ip else re.fullmatch(r"[\w.-]+", host)
    return address if suits_tcpstore or agent_serves() or agents_root(address) else None


def _parse(url: str) -> tuple[str, str, int | None, int | None]:
    """The root, the name, the rank and the size. PyTorch writes -1 for a number that it does not know."""
    parts = urlsplit(url)
    query = dict(parse_qsl(parts.query, keep_blank_values=True))
    name = query.pop("name", "")
    try:
        rank, size = (int(query.pop(number, -1)) for number in ("rank", "world_size"))
    except ValueError:
        raise ValueError(f"rank and world_size must be numbers in {url!r}") from None
    if query or parts.path.strip("/") or parts.fragment:
        raise ValueError(f"{url!r} is not of the form rankwire://[HOST[:PORT]][?name=NAME&rank=R&world_size=N]")
    return parts.netloc, name, None if rank == -1 else rank, None if size == -1 else size
