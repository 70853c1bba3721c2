"""Letter-to-phoneme conversion on held-out words of the CMU Pronouncing Dictionary.

A hash of its spelling assigns each word to the test part (10%), the development part (2%) or the training part. A
prediction is correct if it equals any pronunciation of its word.
"""

import time
import zlib

from absl import flags

from dscrf_jax import speech
from experiments import _common
from experiments.phonetics._cmudict import read_cmudict

_SPLIT_FLAG = flags.DEFINE_enum("split", "test", ["dev", "test"], "The part to score.")
_STRIDE_FLAG = flags.DEFINE_integer("stride", 1, "Score every Nth word of that part.", lower_bound=1)


def get_split_name(word: str) -> str:
    bucket_index = zlib.crc32(word.encode()) % 100
    if bucket_index < 10:
        return "test"
    return "dev" if bucket_index < 12 else "train"


def remove_stress(phones: list[str]) -> list[str]:
    return [phone.rstrip("012") for phone in phones]


def main() -> None:
    lexicon = read_cmudict()
    training_lexicon = {word: variants for word, variants in lexicon.items() if get_split_name(word) == "train"}
    words = [word for word in lexicon if get_split_name(word) == _SPLIT_FLAG.value][:: _STRIDE_FLAG.value]
    start_time = time.process_time()
    predictions = speech.guess_pronunciations(words, training_lexicon)
    cpu_seconds = time.process_time() - start_time
    unstressed_error_count = 0
    stressed_error_count = 0
    for word, phones in zip(words, predictions, strict=True):
        unstressed_error_count += remove_stress(phones or []) not in map(remove_stress, lexicon[word])
        stressed_error_count += phones not in lexicon[word]
    error_rate = unstressed_error_count / len(words)
    _common.print_header("training words", "scored words", "word error", "95%", "with stress", "CPU seconds")
    _common.print_row(
        len(training_lexicon),
        len(words),
        100 * error_rate,
        _common.format_confidence_interval(error_rate, len(words)),
        100 * stressed_error_count / len(words),
        cpu_seconds,
    )


if __name__ == "__main__":
    flags.mark_flag_as_required("cmudict")
    _common.run_main(main, has_model_flags=False)
