"""Writes the benchmarks' tables into a Markdown page."""

import re
from collections.abc import Sequence
from pathlib import Path

_HEADER_LINE_COUNT = 2
_KEY_COLUMN_COUNT = 2


def _find_block(page_text: str, block_name: str) -> re.Match[str]:
    match = re.search(rf"<!-- benchmark: {block_name} -->\n\n(.*?)\n*<!-- end -->", page_text, re.DOTALL)
    if match is None:
        raise SystemExit(f"the page has no block from '<!-- benchmark: {block_name} -->' to '<!-- end -->'")
    return match


def read_block(page_path: Path, block_name: str) -> str:
    """Returns the text between a benchmark's two marker comments."""
    return _find_block(page_path.read_text(encoding="utf-8"), block_name)[1]


def write_block(page_path: Path, block_name: str, text: str) -> None:
    """Replaces the text between a benchmark's two marker comments."""
    page_text = page_path.read_text(encoding="utf-8")
    match = _find_block(page_text, block_name)
    page_text = f"{page_text[: match.start(1)]}{text.strip()}\n\n<!-- end -->{page_text[match.end() :]}"
    page_path.write_text(page_text, encoding="utf-8")


def merge_rows(old_table: str, new_table: str, row_keys: Sequence[tuple[str, ...]]) -> str:
    """Returns the new table's header, and for each key the new row or else the old one.

    A row's key is its first two cells. A key that has no row is listed as not run.
    """
    row_by_key = {
        tuple(cell.strip() for cell in line.split("|")[1 : 1 + _KEY_COLUMN_COUNT]): line
        for table in (old_table, new_table)
        for line in table.splitlines()[_HEADER_LINE_COUNT:]
    }
    rows = [row_by_key.get(key, f"| {' | '.join(key)} | not run |") for key in row_keys]
    return "\n".join([*new_table.splitlines()[:_HEADER_LINE_COUNT], *rows])
