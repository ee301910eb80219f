"""The `rankwire://` init method."""

import contextlib
import os
import sys
from collections.abc import Iterator
from datetime import timedelta
from urllib.parse import parse_qsl, urlsplit

from torch.distributed import constants, distributed_c10d

from .. import _native
from .._diagnosis import Error
from ._store import Store, raises_store_error

# Every store that `rendezvous` has made and not closed, and whether it was for the default process group.
_open_stores: list[tuple[Store, bool]] = []


def rendezvous(url: str, timeout: timedelta | None = None, **_: object) -> Iterator[tuple[Store, int, int]]:
    """PyTorch's handler for `rankwire://[HOST[:PORT]][?name=NAME]`. It yields the store, the rank and the size."""
    is_for_default_group = sys._getframe(1).f_globals is vars(distributed_c10d)
    store, rank, size = _meet(url, timeout)
    if is_for_default_group:
        # PyTorch refuses a second default group, so every rank has destroyed the last one by now.
        for old in [entry for entry in _open_stores if entry[1]]:
            _open_stores.remove(old)
            with contextlib.suppress(Error):
                old[0].close()
    _open_stores.append((store, is_for_default_group))
    yield store, rank, size


@raises_store_error
def _meet(url: str, timeout: timedelta | None) -> tuple[Store, int, int]:
    root, name, rank, size = _parse(url)
    if rank is None or size is None:
        launchers_rank, launchers_size = _native.launch()
        rank, size = launchers_rank if rank is None else rank, launchers_size if size is None else size
    # PyTorch passes its default when the caller gave no timeout, and that must not beat the user's setting.
    is_default = timeout is constants.default_pg_timeout or timeout is constants.default_pg_nccl_timeout
    if is_default and os.environ.get("RANKWIRE_TIMEOUT"):
        timeout = None
    group = _native.Group.join(rank, size, root=root or None, name=f"torch {name}", timeout=timeout)
    return Store(group), rank, size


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
