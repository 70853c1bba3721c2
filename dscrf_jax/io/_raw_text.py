"""The reader of raw text, with one text per line."""

from collections.abc import Iterator

from dscrf_jax.io._reader import Reader, Sentence


class TextReader(Reader):
    """Reads one raw text per line, and splits it with `tokenizer`."""

    def _parse_sentences(self) -> Iterator[Sentence]:
        for line_number, line in self._numbered_lines:
            words = self.tokenizer.split(line)
            tokens = [[word] for word in words]
            yield Sentence(line_number, [line], tokens, record={"text": line, "tokens": words}, text=line)

    def _infer_layout(self, head_lines: list[str]) -> None:
        self.width = 1
