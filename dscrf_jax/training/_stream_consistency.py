"""Keeps the processes of a streamed fit consistent: the same settings, the same examples and the same errors."""

import contextlib
import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from jax.sharding import Mesh

from dscrf_jax.batching import devices
from dscrf_jax.errors import InputError
from dscrf_jax.features import Template
from dscrf_jax.labels import encoding
from dscrf_jax.training._corpus_encoder import CorpusEncoder


@contextlib.contextmanager
def share_input_errors(mesh: Mesh | None) -> Iterator[None]:
    """Raises an `InputError` in every process if the block raises one in any. The block must run no collective."""
    try:
        yield
    except InputError as error:
        list(devices.exchange_values(str(error), mesh))
        raise
    # Only the message is sent, since a sequence index may refer to the other process's partition.
    for process_index, message in enumerate(list(devices.exchange_values(None, mesh))):
        if message is not None:
            raise InputError(f"process {process_index} failed: {message}")


def check_same_settings(encoder: CorpusEncoder, mesh: Mesh | None) -> None:
    """Raises `InputError` if `encoder` differs between processes. The fit compares the weights of a warm start."""
    if devices.get_process_count(mesh) > 1:
        settings = {name: value for name, value in vars(encoder).items() if name != "previous_pipeline"}
        message = "the processes were given different settings for the features or the labels"
        devices.check_same_in_all_processes(_format_canonically(settings), mesh, message)


class ExampleDigest:
    """A SHA-256 digest of the lengths and the labels of examples, in order."""

    def __init__(self) -> None:
        self._digest = hashlib.sha256()

    def hash_chunks[Chunk: Sequence[Any]](self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Yields each list of examples after adding it to the digest."""
        for examples in chunks:
            with contextlib.suppress(TypeError):  # The process that encodes the chunk reports malformed labels.
                labels = encoding.concatenate_labels(example[1] for example in examples)
                if encoding.is_partial(labels):
                    labels = list(map(_format_canonically, labels))
                self._digest.update(repr(([len(example[0]) for example in examples], labels)).encode())
            yield examples

    def check_same_in_all_processes(self, mesh: Mesh | None) -> None:
        """Raises `InputError` if the processes have hashed different examples."""
        message = (
            "the processes were given different data; each needs the whole corpus in the same order, "
            "unless is_partitioned is set"
        )
        devices.check_same_in_all_processes(self._digest.hexdigest(), mesh, message)


def _format_canonically(value: object) -> str:
    """Returns a representation that depends neither on the order of a collection nor on a template's path."""
    if isinstance(value, Template):
        return repr((value.text, value.dialect))
    if isinstance(value, Mapping):
        return repr(sorted((repr(key), _format_canonically(item)) for key, item in value.items()))
    if isinstance(value, Collection) and not isinstance(value, str):
        return repr(sorted(map(repr, value)))
    return repr(value)
