"""Utterances with their transcripts."""

import dataclasses
import functools
from collections.abc import Sequence

from dscrf_jax.errors import InputError
from dscrf_jax.speech._acoustic_model import AcousticModel
from dscrf_jax.speech._alignment import StatePath, TranscriptGraph, build_transcript_graph, is_too_long_to_align
from dscrf_jax.speech._features import FeatureNormalizer
from dscrf_jax.speech._lexicon import Lexicon, Sentence
from dscrf_jax.speech._utterances import Indices, Recording, Utterances


@dataclasses.dataclass(frozen=True)
class Corpus:
    """The input of a training stage or of forced alignment.

    Attributes:
        utterances: The cepstra, or their features after `normalize`.
        transcripts: The words of each utterance, as entries of `lexicon`.
        lexicon: The pronunciations.
        seed: The seed of every random choice in training.
    """

    utterances: Utterances
    transcripts: list[list[str]]
    lexicon: Lexicon
    seed: int

    @functools.cached_property
    def graphs(self) -> list[TranscriptGraph]:
        """The HMM of each transcript."""
        return [build_transcript_graph(words, self.lexicon) for words in self.transcripts]

    def align(self, model: AcousticModel) -> tuple[Utterances, list[StatePath]]:
        """Returns the normalized and adapted features, and their Viterbi paths."""
        return model.adapt_and_align(model.normalizer(self.utterances), self.graphs)

    def normalize(self, normalizer: FeatureNormalizer) -> "Corpus":
        """Returns the corpus with features in place of the cepstra."""
        return dataclasses.replace(self, utterances=normalizer(self.utterances))

    def select(self, indices: Indices) -> "Corpus":
        """Returns the utterances at `indices`."""
        transcripts = [self.transcripts[index] for index in indices]
        return Corpus(self.utterances.select(indices), transcripts, self.lexicon, self.seed)

    def find_unalignable_utterances(self) -> dict[int, str]:
        """Returns the index of each utterance that no model could align, with the cause."""
        causes_by_utterance = {}
        for index, frame_count in enumerate(self.utterances.lengths):
            words = self.transcripts[index]
            graph = self.graphs[index]
            min_frames = self.lexicon.count_min_frames(words)
            if frame_count < min_frames:
                causes_by_utterance[index] = (
                    f"its {frame_count} frames are too few for its {len(words)} word(s), which need {min_frames}"
                )
            elif is_too_long_to_align(frame_count, graph):
                causes_by_utterance[index] = (
                    f"its {frame_count:,} frames times {graph.node_count:,} HMM states exceed the limit; "
                    "split the recording"
                )
        return causes_by_utterance


def tokenize_transcripts(
    lexicon: Lexicon, X: Sequence[Recording], y: Sequence[Sentence], strict: bool = True
) -> list[list[str]]:
    """Checks that each recording has a transcript, and calls `Lexicon.tokenize_transcripts`."""
    if isinstance(X, str) or isinstance(y, str):
        raise InputError("X and y must be lists with one item per recording, got a string")
    if len(X) != len(y) or not len(X):
        raise InputError(f"X and y must have the same nonzero length, got {len(X)} and {len(y)}")
    return lexicon.tokenize_transcripts(y, strict)
