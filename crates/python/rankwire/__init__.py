"""Finds the ranks of a job, swaps their connection details, and names the cause when it cannot.

    with rankwire.Group.from_launcher() as group:
        addresses = group.allgather(rankwire.select_interface().address.encode())

With PyTorch, `init_process_group(init_method="rankwire://")` needs no import of this package.
"""

import _rankwire_autoload

from . import _logging as _logging
from ._diagnosis import Error, Evidence, Icmp, Party
from ._native import VERSION, Group, interfaces, select_interface, unique_id
from ._options import Options
from ._selection import Interface, Selection

_rankwire_autoload.locate_nccl_plugins()

__version__ = VERSION
__all__ = [
    "Error",
    "Evidence",
    "Group",
    "Icmp",
    "Interface",
    "Options",
    "Party",
    "Selection",
    "interfaces",
    "select_interface",
    "unique_id",
]
