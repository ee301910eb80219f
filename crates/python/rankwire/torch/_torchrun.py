"""`torchrun --rdzv-backend=rankwire`: PyTorch's dynamic rendezvous, on a rankwire store that one agent serves.

The workers use that store too, in place of a TCPStore, which cannot be reached at a link-local address.
"""

import contextlib
import os
import re
from datetime import timedelta

from torch.distributed.elastic.rendezvous import (
    RendezvousConnectionError,
    RendezvousHandler,
    RendezvousParameters,
    dynamic_rendezvous,
)
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.utils.distributed import get_free_port

from _rankwire_autoload import AGENTS_VARIABLE

from .. import _native
from .._diagnosis import Error
from ._store import Store

# As for the c10d backend.
_DEFAULT_PORT = 29400
_READ_TIMEOUT = 60


class _Backend(C10dRendezvousBackend):
    @property
    def name(self) -> str:
        return "rankwire"


def create_handler(parameters: RendezvousParameters) -> RendezvousHandler:
    host, port = _parse_endpoint(parameters.endpoint)
    root = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    try:
        store, serves = _open_store(parameters, host, root)
        # Should this agent get rank 0, this is MASTER_ADDR. PyTorch's default, the host's name, may mean loopback.
        parameters.local_addr = parameters.local_addr or (host if serves else _own_address(root))
    except Error as error:
        raise RendezvousConnectionError(f"the agents cannot meet at {root}: {error}") from error
    store.set_timeout(timedelta(seconds=parameters.get_as_int("read_timeout") or _READ_TIMEOUT))
    # The workers inherit these. With the second, the agent of rank 0 starts no TCPStore.
    os.environ.update({AGENTS_VARIABLE: root, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"})
    return dynamic_rendezvous.create_handler(store, _Backend(store, parameters.run_id), parameters)


def _parse_endpoint(endpoint: str) -> tuple[str, int]:
    """PyTorch's own parser refuses a zone. Ours checks the host later."""
    parts = re.fullmatch(r"(?:\[([^]]+)\]|(.*?))(?::(\d+))?", endpoint.strip())
    if not parts or ":" in (parts[2] or ""):
        raise ValueError(f"--rdzv-endpoint={endpoint!r} is not HOST[:PORT], with an IPv6 address in brackets")
    port = int(parts[3] or _DEFAULT_PORT)
    # Port 0 asks for a store that no other agent shares. On loopback none is opened, and the number only names it.
    return parts[1] or parts[2] or "localhost", port or get_free_port()  # type: ignore[no-untyped-call]


def _open_store(parameters: RendezvousParameters, host: str, root: str) -> tuple[Store, bool]:
    """The store, and whether this agent serves it."""
    is_host, timeout = parameters.get_as_bool("is_host"), parameters.get_as_int("join_timeout")
    if is_host or (is_host is None and _native.is_this_host(host)):
        try:
            return Store.serve(root=root, timeout=timeout), True
        except Error as error:
            # Another agent on this host may have been first.
            if is_host or error.cause != "port-in-use":
                raise
            with contextlib.suppress(Error):
                return Store.connect(root=root, timeout=5), False
            raise
    return Store.connect(root=root, timeout=timeout), False


def _own_address(root: str) -> str:
    return _native.select_interface(root=root).address
