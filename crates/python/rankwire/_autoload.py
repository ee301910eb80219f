"""Registers `rankwire://` with PyTorch, which calls this as it is imported."""

import functools
from collections.abc import Iterator
from typing import Any


@functools.cache
def register() -> None:
    """Registers the scheme, once."""
    import torch.distributed as dist

    if dist.is_available():
        dist.register_rendezvous_handler("rankwire", _rendezvous)  # type: ignore[no-untyped-call]


def _rendezvous(url: str, **options: Any) -> Iterator[tuple[Any, int, int]]:
    # Not at the top: `import rankwire.torch` may be what is importing PyTorch.
    from .torch import rendezvous

    return rendezvous(url, **options)
