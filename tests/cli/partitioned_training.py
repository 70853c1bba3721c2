"""Runs one process of a distributed streamed fit, and prints as JSON what it has parsed and spooled.

Usage: python -m tests.cli.partitioned_training train FLAG...
       python -m tests.cli.partitioned_training deep MODEL COORDINATOR PROCESS_ID
"""

import json
import sys

import jax

from dscrf_jax import DeepCRF
from dscrf_jax.cli.main import main
from dscrf_jax.io import _conll, _reader
from dscrf_jax.training import _corpus_stream
from tests.estimators.streaming_data import XOR_SETTINGS, generate_xor_examples, shrink_sizes


def train_deep_tagger(**settings):
    return DeepCRF(**XOR_SETTINGS, **settings).fit_stream(zip(*generate_xor_examples(500, seed=0), strict=True))


def run_process():
    report = {"parsed_lines": [], "spooled_tokens": 0}
    parse_sentences, encode_chunk = _conll.ColumnReader._parse_sentences, _corpus_stream._encode_chunk

    def record_sentences(reader):
        for sentence in parse_sentences(reader):
            report["parsed_lines"] += map(sentence.get_line_number, range(len(sentence.tokens)))
            yield sentence

    def record_chunk(*arguments):
        chunk = encode_chunk(*arguments)
        report["spooled_tokens"] += len(chunk.raw_labels)
        return chunk

    shrink_sizes(setattr)
    _reader._PARTITION_BLOCK_CHARACTERS = 500
    _conll.ColumnReader._parse_sentences = record_sentences
    _corpus_stream._encode_chunk = record_chunk
    if sys.argv[1] == "deep":
        model_path, coordinator, process_id = sys.argv[2:]
        jax.distributed.initialize(coordinator, 2, int(process_id), coordinator_bind_address=coordinator)
        tagger = train_deep_tagger(devices="all")
        if jax.process_index() == 0:
            tagger.save(model_path)
    else:
        main()
    print(json.dumps(report))


if __name__ == "__main__":
    run_process()
