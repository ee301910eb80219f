"""The roll call in the launcher's store, which ends with an invitation to join or with who is missing.

The store may outlive a job's attempts, and still hold the keys of ranks that have crashed. So rank 0 opens a numbered
round each time, and a rank answers each round at most once: a round that it has answered before is an old one.
"""

import json
import logging
import os
import time
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple, Self

import torch.distributed as dist

from .. import _native
from .._diagnosis import Error

# A verdict starts with one of these. After them come the invitation, and the error as JSON.
_JOIN, _FAIL, _OUTSIDERS = b"J", b"F", b"O"

# All in seconds. Ranks poll, since a wait in TCPStore ignores Ctrl-C and prints a warning when it times out.
_LONGEST_PAUSE = 0.5
_PAUSE_PER_RANK = 20e-6
_FIRST_LOOK_FOR_OUTSIDERS = 3
_FIRST_WARNING = 30

_logger = logging.getLogger("rankwire")


class Outsiders(Exception):
    """Some ranks have reached the store without rankwire, and will never answer."""


class Round(NamedTuple):
    number: int
    size: int
    token: str
    """Tells this round from one of the same number in another store."""

    def encode(self) -> str:
        return " ".join(map(str, self))

    @classmethod
    def decode(cls, text: bytes) -> Self:
        number, size, token = text.decode().split()
        return cls(int(number), int(size), token)


class RollCall:
    """One rank's part in one roll call."""

    def __init__(self, store: dist.Store, prefix: str, rank: int, size: int) -> None:
        self._store, self._prefix, self._rank, self._size = store, prefix, rank, size
        self._started = time.monotonic()
        self._last_seen: Round | None = None
        self.round_key = f"{prefix}round"
        self.round: Round | None = None
        """The round that this rank has answered."""

    def run(
        self, invite: Callable[[], bytes], timeout: timedelta | None, has_outsiders: Callable[[], bool] | None
    ) -> bytes:
        """Returns what `invite` has given on rank 0, once every rank has come. All ranks get the same verdict."""
        if self._rank == 0:
            opened = Round(self._store.add(f"{self._prefix}rounds", 1), self._size, os.urandom(8).hex())
            self._store.set(self.round_key, opened.encode())
        next_look, next_warning = _FIRST_LOOK_FOR_OUTSIDERS, _FIRST_WARNING
        while not (verdict := self._poll(invite)):
            waited = time.monotonic() - self._started
            is_overdue = timeout is not None and waited >= timeout.total_seconds()
            if has_outsiders and (is_overdue or waited >= next_look):
                next_look *= 2
                if has_outsiders():
                    verdict = self._propose(_OUTSIDERS)
                    break
            if (is_overdue or waited >= next_warning) and (missing := self._missing()):
                if is_overdue:
                    verdict = self._propose(_failure(missing))
                    break
                next_warning *= 3
                _logger.warning("still waiting: %s", missing)
            elif timeout is not None and waited >= 2 * timeout.total_seconds():
                raise self._error([0], "every rank has answered its roll call, but it has not gone on")
            time.sleep(self._pause(waited / 20))
        return self._follow(verdict)

    def _poll(self, invite: Callable[[], bytes]) -> bytes:
        """The verdict, or nothing yet."""
        if self.round and (verdict := self._read(self._key("verdict"))):
            if not (verdict.startswith(_FAIL) and self._rank in _decode_failure(verdict).ranks):
                return verdict
            # It was given before we came, most likely to the job's previous attempt.
            self.round = None
        self._answer_new_round()
        if self._rank == 0 and self.round and self._store.add(self._key("count"), 0) == self._size:
            try:
                return self._propose(_JOIN + invite())
            except Error as error:
                return self._propose(_failure(error))
        return b""

    def _answer_new_round(self) -> None:
        text = self._read(self.round_key)
        if not text or (current := Round.decode(text)) == self._last_seen:
            return
        self._last_seen = self.round = current
        if current.size != self._size or self._store.add(self._key(f"answers/{self._rank}"), 1) > 1:
            self.round = None
            return
        self._store.append(self._key("ranks"), f"{self._rank} ")  # type: ignore[attr-defined]
        self._store.add(self._key("count"), 1)

    def _propose(self, verdict: bytes) -> bytes:
        """The first proposal in a round is its verdict."""
        if not self.round:
            return verdict
        return self._store.compare_set(self._key("verdict"), "", verdict)  # type: ignore[arg-type]

    def _follow(self, verdict: bytes) -> bytes:
        if verdict.startswith(_JOIN):
            return verdict.removeprefix(_JOIN)
        if verdict.startswith(_OUTSIDERS):
            raise Outsiders
        if self._rank == 0:
            # The store may end with this process, and the others have yet to read the verdict.
            time.sleep(2 * self._pause(_LONGEST_PAUSE))
        raise _decode_failure(verdict)

    def _missing(self) -> Error | None:
        if not self.round:
            note = "the store is up, but rank 0 has opened no roll call in it"
            if self._last_seen and self._last_seen.size != self._size:
                note += f" for {self._size} ranks: its last was for {self._last_seen.size}"
            return self._error([0], note)
        came = set(map(int, self._read(self._key("ranks")).split()))
        missing = [rank for rank in range(self._size) if rank not in came]
        return self._error(missing, f"{len(came)} of {self._size} have reached the store") if missing else None

    def _error(self, ranks: list[int], note: str) -> Error:
        return _native.missing_ranks(ranks, self._size, timedelta(seconds=time.monotonic() - self._started), note)

    def _pause(self, wanted: float) -> float:
        """Large jobs poll more rarely, so the store's load does not grow with the job."""
        return max(min(wanted, _LONGEST_PAUSE), self._size * _PAUSE_PER_RANK, 0.001)

    def _read(self, key: str) -> bytes:
        """Unlike `get`, this does not wait for the key."""
        return self._store.compare_set(key, "", "")

    def _key(self, name: str) -> str:
        assert self.round
        return f"{self._prefix}{self.round.number}/{name}"


def _failure(error: Error) -> bytes:
    return _FAIL + json.dumps(error.args).encode()


def _decode_failure(verdict: bytes) -> Error:
    return Error(*json.loads(verdict.removeprefix(_FAIL)))
