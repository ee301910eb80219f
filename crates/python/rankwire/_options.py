"""The keyword arguments of every function that reads settings."""

from collections.abc import Mapping
from datetime import timedelta
from typing import TypedDict


class Options(TypedDict, total=False):
    """Settings from code. One that is left out, or `None`, comes from the environment or nccl.conf."""

    interfaces: str | None
    """Which interfaces to use, as in `NCCL_SOCKET_IFNAME`."""
    family: str | None
    """`"AF_INET"` or `"AF_INET6"`."""
    root: str | None
    """Where to meet, such as `"node0:29500"`."""
    job_key: str | None
    """The secret that admits a rank."""
    timeout: float | timedelta | None
    """Seconds that a join or a call may wait. `math.inf` is for ever."""
    link_timeout: float | timedelta | None
    """Seconds that a peer's kernel may be silent while a call waits on it."""
    port_range: str | None
    """The ports that listeners may take, such as `"40000-40999"`."""
    advertise: str | None
    """The address that peers should dial, behind NAT."""
    encrypt: bool | None
    """Whether every TCP link uses TLS."""
    name: str | None
    """Keeps this join apart from others that overlap with it at the same address."""
    must_agree: Mapping[str, object] | None
    """The join fails with `settings-mismatch` unless the text of these values is the same on every rank."""
    settings: Mapping[str, str | float] | None
    """Any setting, by the name of its variable."""
