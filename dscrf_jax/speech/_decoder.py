"""Multi-pass decoding: unsupervised fMLLR and MLLR adaptation, followed by the final pass."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import numpy as np

from dscrf_jax import batching, ngram, progress
from dscrf_jax.errors import InputError
from dscrf_jax.generative import Mixtures
from dscrf_jax.speech._acoustic_model import AcousticModel, create_gmm_scorer, get_default_lm_scale
from dscrf_jax.speech._adaptation import apply_mllr, gather_aligned_frames
from dscrf_jax.speech._alignment import (
    AcousticScores,
    Scorer,
    TranscriptGraph,
    build_transcript_graph,
    split_into_chunks,
)
from dscrf_jax.speech._lattice import Lattice, Weights, import_beam_search
from dscrf_jax.speech._lexical_tree import build_lexical_tree
from dscrf_jax.speech._lexicon import MARKER_TOKENS, Lexicon
from dscrf_jax.speech._utterances import Utterances
from dscrf_jax.validation import check_argument

NON_WORD_TOKENS = (*MARKER_TOKENS, ngram.UNKNOWN)

_MAX_ADAPTATION_SEGMENT_FRAMES = 2048  # Aligning a long recording in one piece would take quadratic time.


@dataclasses.dataclass(frozen=True)
class Beam:
    """The pruning settings. Widths are in nats of LM probability, and are multiplied by the default LM scale.

    Args:
        width: Tokens that score this much below the best token of a frame are pruned.
        max_tokens: The approximate maximum number of active tokens per frame.
        lattice_width: Paths that score this much below the best path are pruned from the lattice.
    """

    width: float = 16.0
    max_tokens: int = 5000
    lattice_width: float = 10.0

    def __post_init__(self) -> None:
        # The first two names are those of the settings of `Recogniser`.
        check_argument(self.width > 0, "beam", "a number > 0", self.width)
        check_argument(self.max_tokens >= 1, "hypotheses", "a number >= 1", self.max_tokens)
        check_argument(self.lattice_width > 0, "lattice_width", "a number > 0", self.lattice_width)


class Decoder:
    """An acoustic model with the search network of a lexicon and a language model.

    Raises:
        InputError: The lexicon and the language model have no word in common.
    """

    def __init__(self, model: AcousticModel, lexicon: Lexicon, lm: ngram.Model, beam: Beam) -> None:
        self.model = model
        self._lexicon = lexicon
        self._beam = beam
        self._vocabulary = [None if word in NON_WORD_TOKENS else lexicon.find_entry(word) for word in lm.words]
        if not any(self._vocabulary):
            raise InputError(f"none of the language model's words, such as {lm.words[-1]!r}, is in the lexicon")
        self._tree = build_lexical_tree(self._vocabulary, lm, lexicon, model.topology)
        self._lm_automaton = ngram.automaton(lm)

    def decode(self, utterances: Utterances) -> list[Lattice]:
        """Runs all passes over unnormalized cepstra."""
        hybrid_weight = self.model.hybrid.interpolation_weight if self.model.hybrid else 0.0
        gmm_scorer, features = self.run_adaptation_passes(utterances)
        scorer = self.interpolate_with_hybrid(gmm_scorer, features, hybrid_weight)
        return self.run_pass(utterances, scorer, self.model.final_pass_weights, hybrid_weight)

    def run_adaptation_passes(self, utterances: Utterances) -> tuple[Scorer, Utterances]:
        """Adapts to each speaker without transcripts. Returns the GMM scorer and the features for the final pass."""
        model = self.model
        features = model.normalizer(utterances)
        segments = features.split_into_segments(_MAX_ADAPTATION_SEGMENT_FRAMES)
        if model.speaker_independent_gmms is not None:
            graphs = self._decode_to_graphs(segments, model.speaker_independent_gmms)
            segments = model.adapt_features(segments, graphs)
            features = segments.join_segments(features)
        if model.uses_mllr:
            return self._create_mllr_scorer(segments, features), features
        return create_gmm_scorer(model.gmms, features), features

    def interpolate_with_hybrid(self, gmm_scorer: Scorer, features: Utterances, hybrid_weight: float) -> Scorer:
        """Returns the scorer of the final pass, which is `gmm_scorer` if the model has no hybrid part."""
        hybrid = self.model.hybrid
        if hybrid is None:
            return gmm_scorer

        def score_utterances(utterance_indices: Sequence[int]) -> list[AcousticScores]:
            batch = features.select(utterance_indices)
            hybrid_scores = batching.split_sequences(hybrid_weight * hybrid.compute_scores(batch.frames), batch.lengths)
            if hybrid_weight == 1:
                return hybrid_scores
            return [
                weighted_scores + (1 - hybrid_weight) * gmm_scores
                for weighted_scores, gmm_scores in zip(hybrid_scores, gmm_scorer(utterance_indices), strict=True)
            ]

        return score_utterances

    def run_pass(
        self, utterances: Utterances, scorer: Scorer, weights: Weights, hybrid_weight: float = 0.0
    ) -> list[Lattice]:
        """Runs one beam search per utterance.

        Args:
            utterances: Only their lengths and speakers are used.
            scorer: Computes the acoustic scores. It is called in order of speaker.
            weights: The LM scale and the word penalty.
            hybrid_weight: The hybrid model's weight in the scores, which determines the scale of the beam.

        Returns:
            The pruned lattice of each utterance.
        """
        run_beam_search = import_beam_search().run_beam_search
        beam_scale = get_default_lm_scale(hybrid_weight)

        def decode_utterance(scores: AcousticScores) -> Lattice:
            junctions, arcs = run_beam_search(
                np.ascontiguousarray(scores, np.float32),
                self._tree,
                self._lm_automaton,
                float(weights.scale),
                float(weights.penalty),
                self._beam.width * beam_scale,
                int(self._beam.max_tokens),
            )
            return Lattice(junctions, arcs, self._vocabulary, weights).pruned(self._beam.lattice_width * beam_scale)

        lattices_by_utterance: dict[int, Lattice] = {}
        speaker_order = np.argsort(utterances.speaker_ids, kind="stable")
        with progress.create_bar("decoding", "utterances", len(utterances)) as progress_bar:
            for chunk_utterance_indices in split_into_chunks(speaker_order, utterances.lengths):
                lattices_by_utterance.update(
                    zip(
                        chunk_utterance_indices,
                        batching.map_threads(decode_utterance, scorer(chunk_utterance_indices)),
                        strict=True,
                    )
                )
                progress_bar.update(len(chunk_utterance_indices))
        return [lattices_by_utterance[index] for index in range(len(utterances))]

    def _decode_to_graphs(self, features: Utterances, gmms: Mixtures) -> list[TranscriptGraph]:
        """Returns the graph of each utterance's best hypothesis, which supervises adaptation."""
        lattices = self.run_pass(features, create_gmm_scorer(gmms, features), self.model.adaptation_pass_weights)
        return [build_transcript_graph(lattice.best(), self._lexicon) for lattice in lattices]

    def _create_mllr_scorer(self, segments: Utterances, features: Utterances) -> Scorer:
        """Decodes `segments`, and returns a scorer of `features` whose means are adapted to each speaker."""
        gmms = self.model.gmms
        paths = self.model.align(segments, self._decode_to_graphs(segments, gmms))
        segment_indices_by_speaker = segments.group_by_speaker()

        @functools.lru_cache(1)  # Utterances are requested in order of speaker.
        def get_speaker_scorer(speaker_id: int) -> Scorer:
            frames, senones = gather_aligned_frames(segments, paths, segment_indices_by_speaker[speaker_id])
            return create_gmm_scorer(apply_mllr(gmms, frames, senones), features)

        def score_utterances(utterance_indices: Sequence[int]) -> list[AcousticScores]:
            utterance_scores = []
            for speaker_id, speaker_utterance_indices in itertools.groupby(
                utterance_indices, lambda index: features.speaker_ids[index]
            ):
                utterance_scores += get_speaker_scorer(speaker_id)(list(speaker_utterance_indices))
            return utterance_scores

        return score_utterances
