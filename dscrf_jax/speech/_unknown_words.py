"""Pronounces the words that a lexicon lacks: by letter-to-phoneme conversion, or else as spoken noise."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from dscrf_jax.generative import Mixtures
from dscrf_jax.serialization import PathLike
from dscrf_jax.speech._acoustic_model import AcousticModel
from dscrf_jax.speech._alignment import HmmTopology
from dscrf_jax.speech._g2p import LetterToPhonemeModel
from dscrf_jax.speech._lexicon import STATES_PER_PHONE, Lexicon, LexiconEntries, load_lexicon
from dscrf_jax.speech._punctuation import is_annotation
from dscrf_jax.validation import check_argument

SPOKEN_NOISE_PHONE = "spn"

_SPOKEN_NOISE_SELF_LOOP_PROB = 0.9


def guess_pronunciations(words: Sequence[str], lexicon: PathLike | LexiconEntries) -> list[list[str] | None]:
    """Trains a letter-to-phoneme (G2P) model on a lexicon, and predicts the phones of words.

    Args:
        words: The words, in any letter case. They are not looked up in the lexicon.
        lexicon: A file for `io.read_lexicon`, or a dict from each word to a string of phones or to a list of
            pronunciations.

    Returns:
        The phones of each word, with stress marks if the lexicon has them. None for a word that has a digit, or a
        letter that no entry has.

    Raises:
        InputError: `words` is a string, or the lexicon is invalid.
    """
    check_argument(not isinstance(words, str), "words", "a list of strings", words)
    return LetterToPhonemeModel(load_lexicon(lexicon)).pronounce(words)


def pronounce_unknown_words(words: Sequence[str], lexicon: Lexicon) -> dict[str, list[str]]:
    """Returns the phones of each word. No model is trained unless a word has only letters and punctuation."""
    pronunciations = {word: [SPOKEN_NOISE_PHONE] for word in words}
    spelled_words = [
        word
        for word in words
        if any(map(str.isalpha, word)) and not any(map(str.isdigit, word)) and not is_annotation(word)
    ]
    if spelled_words:
        predictions = LetterToPhonemeModel(lexicon).pronounce(spelled_words)
        pronunciations |= {word: phones for word, phones in zip(spelled_words, predictions, strict=True) if phones}
    return pronunciations


def add_spoken_noise_phone(model: AcousticModel) -> AcousticModel:
    """Appends a phone whose states have one Gaussian, with the mean and the variance of all speech senones."""
    tree, first_senone = model.topology.tree.append_phone()
    new_senones = [first_senone] * STATES_PER_PHONE

    def extend_gmms(gmms: Mixtures) -> Mixtures:
        speech_means = np.asarray(gmms.means[STATES_PER_PHONE:])
        weights = np.exp(np.asarray(gmms.log_weights[STATES_PER_PHONE:]))[..., None] / len(speech_means)
        mean = (weights * speech_means).sum((0, 1))
        variance = (weights * (gmms.covariances[STATES_PER_PHONE:] + (speech_means - mean) ** 2)).sum((0, 1))
        log_weights = np.where(np.arange(speech_means.shape[1]) == 0, 0, -np.inf)
        return Mixtures(
            np.insert(gmms.log_weights, new_senones, log_weights, 0),
            np.insert(gmms.means, new_senones, mean, 0),
            np.insert(gmms.covariances, new_senones, variance, 0),
        )

    return dataclasses.replace(
        model,
        topology=HmmTopology(
            tree, np.insert(model.topology.self_loop_probs, new_senones, _SPOKEN_NOISE_SELF_LOOP_PROB)
        ),
        gmms=extend_gmms(model.gmms),
        speaker_independent_gmms=model.speaker_independent_gmms and extend_gmms(model.speaker_independent_gmms),
        hybrid=None,
    )
