"""Progress bars on standard error. They appear in a terminal or notebook, after one second of work."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tqdm.auto import tqdm


def create_bar(description: str, unit: str, total: int | None = None) -> "tqdm":
    """Creates a progress bar to use as a context manager. It is erased when it closes."""
    from tqdm.auto import tqdm  # It is slow to import, and a portable model shows no bar.

    return tqdm(desc=description, unit=f" {unit}", total=total, disable=None, delay=1.0, leave=False)
