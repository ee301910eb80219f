"""The library's records, on the logger named `rankwire`."""

import atexit
import logging
import os

from ._native import restart_logging, stop_logging

_logger = logging.getLogger("rankwire")


def lowest_level() -> int:
    """The level below which records need not be made."""
    return _logger.getEffectiveLevel()


def emit(records: list[tuple[int, str]], chosen: bool) -> None:
    """Logs levels and messages. Those that `RANKWIRE_LOG` has `chosen` pass whatever the logger's level."""
    for level, message in records:
        if not chosen:
            _logger.log(level, "%s", message)
            continue
        record = _logger.makeRecord(_logger.name, level, __file__, 0, "%s", (message,), None)
        if _logger.hasHandlers():
            _logger.handle(record)
        elif logging.lastResort:
            logging.lastResort.handle(record)


atexit.register(stop_logging)
os.register_at_fork(after_in_child=restart_logging)
