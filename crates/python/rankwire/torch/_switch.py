"""`RANKWIRE_TORCH=1`: `env://` and `tcp://` keep PyTorch's store and ports, and get rankwire's group beside them.

A job that would start without the switch must start with it. Where only rankwire fails, it warns and steps aside.
"""

import contextlib
import logging
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from .. import _native
from .._diagnosis import Error
from ._job import Caller, choose_interfaces, find_caller, watch
from ._launchers_store import Address, LaunchersStore, count_as_ours
from ._roll_call import Outsiders
from ._store import raises_store_error

# The roll call has shown that every rank is there, so a join that takes longer is blocked.
_JOIN_TIMEOUT = timedelta(seconds=20)

_logger = logging.getLogger("rankwire")


@raises_store_error
def create_store(
    create: Callable[[], dist.Store],
    hostname: str,
    port: int,
    rank: int,
    world_size: int,
    timeout: timedelta,
    use_libuv: bool = True,
    *_newer: object,
    **_newer_options: object,
) -> dist.Store:
    """Takes the place of PyTorch's `_create_c10d_store`, which `create` calls with the same arguments."""
    caller = find_caller()
    # Anyone else may want a store on only some of the ranks.
    if not (caller.is_default_group or caller.is_rpc) or not 0 <= rank < world_size or not 0 < port < 1 << 16:
        store = create()
        with contextlib.suppress(dist.DistError):
            count_as_ours(store)
        return store

    launchers = LaunchersStore(Address(hostname, port), rank, world_size, timeout, use_libuv=use_libuv)
    round = _start_job(launchers, rank, world_size, caller)
    if launchers.agents_prefix:
        store = dist.PrefixStore(launchers.agents_prefix, launchers.store)
    else:
        count_as_ours(launchers.store)
        store = create()
    # Gloo and NCCL would read the addresses that an earlier attempt, or an earlier default group, has left there.
    return dist.PrefixStore(f"rankwire/{round}", store) if round > 1 and caller.is_default_group else store


def _start_job(launchers: LaunchersStore, rank: int, size: int, caller: Caller) -> int:
    """Returns the roll call's round, or 0 if it has failed."""
    try:
        invitation = launchers.call_roll(expect_outsiders=True)
    except Outsiders:
        _step_aside("some ranks have come without it: set RANKWIRE_TORCH=1 and install rankwire for every rank")
        return 0
    except Error as error:
        if error.cause == "missing-ranks":
            raise
        _step_aside(error)
        return 0
    if size > 1:
        _join(invitation.id, rank, size, caller)
    return invitation.round


def _join(invitation: bytes, rank: int, size: int, caller: Caller) -> None:
    try:
        job = _native.Job(rank, size, invitation, timeout=_JOIN_TIMEOUT)
        nccl_failure = choose_interfaces(job, rank, caller)
        if caller.is_default_group and not nccl_failure:
            watch(job, caller)
        else:
            job.close()
    except Error as error:
        if any(name.startswith("NCCL_") for name in error.evidence.settings):
            raise
        _step_aside(error)
        return
    if nccl_failure:
        raise nccl_failure


def _step_aside(reason: object) -> None:
    _logger.warning("PyTorch goes on without rankwire: %s", reason)
