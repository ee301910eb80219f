"""What the interface selector returns."""

from typing import NamedTuple


class Interface(NamedTuple):
    """An interface that can be used."""

    name: str
    address: str
    """Its best address."""
    ifindex: int
    alternate: str | None
    """Its best address of the other family."""


class Selection(NamedTuple):
    """Every interface of this host."""

    selected: list[Interface]
    """Best first."""
    skipped: dict[str, str]
    """Why each of the others was passed over, by name."""
