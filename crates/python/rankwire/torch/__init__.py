"""rankwire's key-value store as a `torch.distributed.Store`, and the `rankwire://` init method."""

from _rankwire_autoload import register

from ._rendezvous import rendezvous
from ._store import Store, StoreError

__all__ = ["Store", "StoreError", "rendezvous"]

# For when PyTorch's autoload is switched off.
register()
