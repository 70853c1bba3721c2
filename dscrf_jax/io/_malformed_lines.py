"""Collects the malformed lines of a file, so that one message lists them all, or a flag skips them."""

from dscrf_jax.errors import DataWarning, InputError, warn

_MAX_LISTED_LINES = 20
# More than both of these is a wrong format or encoding, and not a few damaged lines.
_MAX_SKIPPED_COUNT = 100
_MAX_SKIPPED_FRACTION = 0.05


class MalformedLines:
    """The errors of one file that each concern a single line.

    Args:
        file_name: The name of the file, for messages.
        skip: Whether a few such lines cause a `DataWarning` instead of an `InputError`.
        fails_fast: Whether the first error ends reading, as it must if a program waits for an answer on a pipe.
    """

    def __init__(self, file_name: str, skip: bool = False, fails_fast: bool = False) -> None:
        self._file_name = file_name
        self._skip = skip
        self._fails_fast = fails_fast
        self._cause_by_line: dict[tuple[int, int], str] = {}

    @property
    def is_fatal(self) -> bool:
        """Whether `report` will raise, so that no more sentences should be used."""
        return bool(self._cause_by_line) and not self._skip

    @property
    def should_stop(self) -> bool:
        """Whether the rest of the file need not be searched for more errors."""
        return (self.is_fatal and self._fails_fast) or self._is_over_limit

    def record(self, line_number: int, cause: str, item_number: int = 0) -> None:
        """Records the first error of a line or, in a JSON array, of an item."""
        self._cause_by_line.setdefault((line_number, item_number), cause)

    def report(self) -> None:
        """Raises `InputError` for the recorded lines, or issues a `DataWarning` if they were skipped."""
        if not self._cause_by_line:
            return
        errors = [(line_number, cause) for (line_number, _), cause in sorted(self._cause_by_line.items())]
        (first_line, first_cause), *other_errors = errors
        line_count = len(self._cause_by_line)
        if self._is_over_limit:
            summary = f"At least {line_count:,} lines are malformed, which is too many to skip"
            raise InputError(f"{first_cause}. {summary}", file=self._file_name, line=first_line)
        details = [f"\n  line {line_number}: {cause}" for line_number, cause in other_errors[: _MAX_LISTED_LINES - 1]]
        if unlisted_errors := other_errors[_MAX_LISTED_LINES - 1 :][:_MAX_SKIPPED_COUNT]:
            line_numbers = ", ".join(str(line_number) for line_number, _ in unlisted_errors)
            details.append(f"\n  also lines {line_numbers}{', ...' if unlisted_errors[-1] != other_errors[-1] else ''}")
        if self._skip:
            summary = f"skipped {line_count:,} malformed line(s), or the undecodable bytes in them. The first"
            warn(InputError(f"{summary}: {first_cause}", file=self._file_name, line=first_line), DataWarning)
            return
        summary = f"{line_count:,} line(s) are malformed; --skip_malformed (in Python, skip_malformed=True) skips them"
        separator = "\n" if details else ". "
        raise InputError(f"{first_cause}{''.join(details)}{separator}{summary}", file=self._file_name, line=first_line)

    @property
    def _is_over_limit(self) -> bool:
        line_count = len(self._cause_by_line)
        if line_count <= _MAX_SKIPPED_COUNT:
            return False
        return line_count > _MAX_SKIPPED_FRACTION * max(next(reversed(self._cause_by_line)))
