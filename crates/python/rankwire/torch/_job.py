"""What a PyTorch job gets from its ranks' group: an interface that works, and the name of a rank that dies."""

import atexit
import functools
import logging
import multiprocessing
import multiprocessing.util
import os
import re
import sys
from datetime import timedelta
from typing import Any, NamedTuple

from torch.distributed import distributed_c10d

from .. import _native
from .._diagnosis import Error, abort_reason
from ._store import Store, uncaught_exception

# A backend's error may only echo another rank's end. That rank gets this long to say what has happened to it.
_ECHO_PATIENCE = timedelta(seconds=2)
_BACKEND_ERROR = re.compile("gloo|nccl", re.IGNORECASE)
# How far up the stack the function is that has asked for a rendezvous.
_FRAMES = 10

_logger = logging.getLogger("rankwire")


class Caller(NamedTuple):
    """What a rendezvous is for. PyTorch does not tell its handlers."""

    is_default_group: bool
    is_rpc: bool
    uses_nccl: bool


class _Watched(NamedTuple):
    job: _native.Job
    is_default_group: bool
    store: Store | None
    """The store on the job's group. Ranks that are behind need it after rank 0 has destroyed its process group."""


_watched: list[_Watched] = []


def find_caller() -> Caller:
    frame = sys._getframe()
    for _ in range(_FRAMES):
        function = frame.f_globals.get("__name__"), frame.f_code.co_name
        if function == (distributed_c10d.__name__, "init_process_group"):
            return Caller(True, False, uses_nccl="nccl" in str(frame.f_locals.get("backend")))
        if function == ("torch.distributed.rpc", "init_rpc"):
            return Caller(False, True, False)
        frame = frame.f_back or frame
    return Caller(False, False, False)


def choose_interfaces(job: _native.Job, rank: int, caller: Caller) -> Error | None:
    """Surveys the hosts, and sets the variables of the libraries that can connect. Returns why NCCL cannot, if it must.

    Any other library's failure is a warning. The job may not use it, and Gloo, which dials each pair of ranks one way
    only, can get by where the survey cannot.
    """
    survey = job.survey()
    if not survey:
        return None
    summary, exports, failures = survey
    os.environ.update(exports)
    if caller.uses_nccl and "NCCL" in failures:
        return failures["NCCL"]
    if rank == 0 and sys.stderr:
        sys.stderr.write(f"rankwire: {summary}\n")
    for library in "Gloo", "TensorPipe" if caller.is_rpc else "NCCL":
        if library in failures:
            _logger.warning("%s", failures[library])
    return None


def watch(job: _native.Job, caller: Caller, store: Store | None = None) -> None:
    """Names a rank that dies, until the default process group is destroyed, or else until the exit."""
    job.watch()
    if caller.is_default_group:
        # PyTorch refuses a second default group, so every rank has destroyed the last one by now.
        for old in [entry for entry in _watched if entry.is_default_group]:
            _watched.remove(old)
            old.job.close()
        _watch_destruction()
    _watch_exits()
    _watched.append(_Watched(job, caller.is_default_group, store))


@functools.cache
def _watch_destruction() -> None:
    """After `destroy_process_group`, a rank may end in any way that it likes."""
    module: Any = distributed_c10d
    update = getattr(module, "_update_default_pg", None)
    if update is None:
        return

    @functools.wraps(update)
    def update_and_leave(group: object) -> None:
        update(group)
        # In a `finally` block, the exception may be about to end this rank, and the others should then hear of it.
        if group is None and sys.exception() is None:
            for job, is_default_group, store in _watched:
                if is_default_group and store:
                    job.stop_watching()
                elif is_default_group:
                    job.close()

    module._update_default_pg = update_and_leave


@functools.cache
def _watch_exits() -> None:
    """The native side leaves as the process exits. These hooks add an exception's text, and cover `os._exit`."""
    atexit.register(_leave_if_uncaught)
    if multiprocessing.parent_process():
        # It runs in a `finally` block around the child's target. A forked child then skips every exit handler.
        multiprocessing.util.Finalize(None, _leave_child, exitpriority=0)


os.register_at_fork(after_in_child=_watch_exits.cache_clear)


def _leave_if_uncaught() -> None:
    if exception := uncaught_exception():
        _leave(exception)


def _leave_child() -> None:
    exception = sys.exception()
    if isinstance(exception, SystemExit) and exception.code:
        # As torch.multiprocessing.spawn ends a rank that has raised.
        exception = exception.__context__ or exception
    if exception or multiprocessing.get_start_method(allow_none=True) != "spawn":
        _leave(exception)


def _leave(exception: BaseException | None) -> None:
    reason = abort_reason(exception) if exception else None
    may_be_echo = reason and not isinstance(exception, Error) and _BACKEND_ERROR.search(reason)
    for entry in reversed(_watched):
        entry.job.close(reason, _ECHO_PATIENCE if may_be_echo else timedelta())
