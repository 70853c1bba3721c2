"""The flag that names the CMU Pronouncing Dictionary."""

from absl import flags

from dscrf_jax import io

_CMUDICT_FLAG = flags.DEFINE_string("cmudict", None, "The file cmudict.dict, from github.com/cmusphinx/cmudict.")


def read_cmudict() -> dict[str, list[list[str]]]:
    """Reads `--cmudict` with its stress marks."""
    return io.read_lexicon(str(_CMUDICT_FLAG.value), keep_stress=True)
