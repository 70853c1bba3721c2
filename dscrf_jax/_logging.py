"""Suppression of a library's log records, where its exception already reports the failure."""

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def silence_logger(logger: logging.Logger) -> Iterator[None]:
    """Drops the logger's records for the duration of the block."""

    def drop_record(_: logging.LogRecord) -> bool:
        return False

    logger.addFilter(drop_record)
    try:
        yield
    finally:
        logger.removeFilter(drop_record)
