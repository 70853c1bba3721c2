"""`Reader.read_partition`."""

import json

import pytest

from dscrf_jax import io
from dscrf_jax.io import _reader

FORMAT_SENTENCE = {
    "columns": lambda index: f"a{index} X\nb Y\n" + "\n" * (1 + index % 2),
    "conllu": lambda index: f"# sent_id = {index}\n1\ta{index}\t_\tX\t_\t_\t0\troot\t_\t_\n\n",
    "crfsuite": lambda index: f"X\tw=a{index}\nY\tw=b\tlast\n\n",
    "jsonl": lambda index: json.dumps({"tokens": [f"a{index}", "b"], "labels": ["X", "Y"]}) + "\n",
}


@pytest.mark.parametrize("format", FORMAT_SENTENCE)
def test_parts_have_each_sentence_once_with_its_line_numbers(format, tmp_path, monkeypatch):
    monkeypatch.setattr(_reader, "_PARTITION_BLOCK_CHARACTERS", 60)
    path = tmp_path / "train"
    path.write_text("".join(map(FORMAT_SENTENCE[format], range(50))))
    partitions = [io.open_corpus(path, format).read_partition(part_index, 3) for part_index in range(3)]
    first_blocks, parts = zip(*[(first_block, list(part)) for first_block, part in partitions], strict=True)
    assert first_blocks[0] == first_blocks[1] == first_blocks[2] != []
    assert min(map(len, parts)) > 10
    sentences = sorted(first_blocks[0] + parts[0] + parts[1] + parts[2], key=lambda sentence: sentence.first_line)
    assert sentences == io.open_corpus(path, format).read_sentences()


def test_line_checksum_covers_the_blocks_of_other_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(_reader, "_PARTITION_BLOCK_CHARACTERS", 60)
    text = "".join(map(FORMAT_SENTENCE["columns"], range(50)))

    def compute_checksum(file_text, part_index):
        (tmp_path / "train").write_text(file_text)
        reader = io.open_corpus(tmp_path / "train", "columns")
        list(reader.read_partition(part_index, 2)[1])
        return reader.get_line_checksum()

    edited_text = text.replace("a40 X", "a40 Y")
    assert compute_checksum(text, 0) == compute_checksum(text, 1)
    assert compute_checksum(edited_text, 0) == compute_checksum(edited_text, 1) != compute_checksum(text, 0)
