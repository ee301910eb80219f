"""The one exception, and the data that it carries."""

import json
from typing import Any, NamedTuple


class Party(NamedTuple):
    """One end of a connection. Each field is there when it is known."""

    rank: int | None
    host: str | None
    pid: int | None
    address: str | None
    """With the port."""
    interface: str | None


class Icmp(NamedTuple):
    """An ICMP error that the kernel received."""

    kind: int
    code: int
    sender: str | None


class Evidence(NamedTuple):
    """What was observed. Each field is there when it applies."""

    errno: int | None
    poll_events: int | None
    icmp: Icmp | None
    attempts: int | None
    elapsed: float | None
    """In seconds."""
    length: int | None
    """Of a message that did not fit."""
    settings: list[str]
    """The names of those that ranks disagree on."""
    notes: list[str]


class Error(RuntimeError):
    """A failure, or a finding that was worked around. Its text is the whole diagnosis."""

    __module__ = "rankwire"

    cause: str
    """Why, such as `"missing-ranks"`. The names are stable."""
    summary: str
    """What failed, in one line."""
    phase: str | None
    ranks: list[int]
    """The ranks that are at fault, missing or out of reach."""
    local: Party
    """The end that saw it first-hand."""
    peer: Party
    evidence: Evidence
    likely: str | None
    advice: str | None

    def __init__(self, message: str, diagnosis: str) -> None:
        """`diagnosis` is the JSON that the `rankwire` command prints under that name."""
        super().__init__(message, diagnosis)
        fields = json.loads(diagnosis)
        vars(self).update(fields)
        self.ranks = [rank for first, last in fields["ranks"] for rank in range(first, last + 1)]
        self.local, self.peer = Party(**fields["local"]), Party(**fields["peer"])
        self.evidence = _evidence(**fields["evidence"])

    def __str__(self) -> str:
        return str(self.args[0])

    def __repr__(self) -> str:
        return f"<rankwire.Error {self.cause}: {self.summary!r}>"


def abort_reason(exception: BaseException) -> str | None:
    """What to tell the other ranks when `exception` ends this one, unless it is a clean exit."""
    if isinstance(exception, GeneratorExit) or (isinstance(exception, SystemExit) and not exception.code):
        return None
    text = f"{type(exception).__name__}: {exception}".removesuffix(": ")
    return text.encode(errors="replace").decode()


def _evidence(icmp: dict[str, Any] | None, elapsed: dict[str, int] | None, **rest: Any) -> Evidence:
    seconds = elapsed["secs"] + elapsed["nanos"] / 1e9 if elapsed else None
    return Evidence(icmp=Icmp(**icmp) if icmp else None, elapsed=seconds, **rest)
