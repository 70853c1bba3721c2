"""IBM Models 3, 4 and 5 as `AlignmentModel` implementations. Importing this module requires numba."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from dscrf_jax.serialization import Arrays
from dscrf_jax.translation._text import EncodedText
from dscrf_jax.translation._word_classes import cluster_words
from dscrf_jax.translation.alignment._hill_climbing import (
    CONTEXT_COUNT,
    FERTILITY_COUNT,
    HEAD_CONTEXT_COUNT,
    MAX_DISTORTION,
    WORD_CLASS_COUNT,
    DistortionTable,
    ScoreTables,
    SentencePair,
    run_hill_climbing,
)
from dscrf_jax.translation.alignment._models import (
    AlignmentModel,
    Hmm,
    LinkScores,
    ModelCounts,
    SentenceBatch,
    WordIdMap,
)

# This is not re-estimated. Models 3 and 4 are deficient (they give probability to impossible alignments) except for
# the NULL word, so EM would align more and more words to it.
_NULL_INSERTION_PROBABILITY = 0.2
_SMOOTHING_PRIOR_COUNT = 20
_MIN_EMISSION_PROBABILITY = 1e-37


class FertilityModel(NamedTuple):
    """One direction of IBM Model 3, 4 or 5. An array over words has an extra last row for unknown words.

    Attributes:
        model_number: 3, 4 or 5.
        hmm: The model whose Viterbi alignment is the starting point of hill climbing. It is not re-estimated.
        log_fertilities: `log p(fertility | source word)`.
        distortions: `p(distance | context)`.
        source_classes: The class of each source word.
        target_classes: The class of each target word.
    """

    model_number: int
    hmm: Hmm
    log_fertilities: Float[np.ndarray, "source_words+1 fertilities"]
    distortions: DistortionTable
    source_classes: Int[np.ndarray, " source_words+1"]
    target_classes: Int[np.ndarray, " target_words+1"]

    def create_counts(self) -> ModelCounts:
        return np.zeros_like(self.log_fertilities), np.zeros_like(self.distortions)

    def run_e_step(
        self, emissions: LinkScores, batch: SentenceBatch, counts: ModelCounts
    ) -> tuple[LinkScores, ModelCounts]:
        alignments = np.array(self.hmm.find_best_alignments(emissions, batch), np.int64)
        log_emissions = np.log(np.maximum(np.asarray(emissions), _MIN_EMISSION_PROBABILITY))
        log_emissions = log_emissions.transpose(2, 0, 1).astype(np.float64, "C")
        score_tables = ScoreTables(
            model_number=self.model_number,
            log_fertilities=self.log_fertilities,
            distortions=self.distortions,
            cumulative_distortions=self.distortions.cumsum(1),
            null_insertion_probability=_NULL_INSERTION_PROBABILITY,
        )
        fertility_counts, distortion_counts = counts
        posteriors = np.zeros(log_emissions.shape, np.float32)
        for row in np.flatnonzero(batch.lengths[0]):
            source_ids = batch.word_ids[0, : batch.lengths[0, row] + 1, row].copy()  # Contiguous, for numba.
            target_ids = batch.word_ids[1, : batch.lengths[1, row] + 1, row]
            sentence_pair = SentencePair(
                log_emissions[row], source_ids, self.source_classes[source_ids], self.target_classes[target_ids]
            )
            alignment = alignments[row, : len(target_ids)]
            run_hill_climbing(
                score_tables, sentence_pair, alignment, posteriors[row], fertility_counts, distortion_counts
            )
        return posteriors.transpose(1, 2, 0), counts  # type: ignore[return-value]  # JAX accepts NumPy arrays.

    def run_m_step(self, counts: ModelCounts) -> "FertilityModel":
        fertility_counts, distortion_counts = counts
        head_distortions = _estimate_distributions(distortion_counts[:HEAD_CONTEXT_COUNT])
        non_head_distortions = _estimate_distributions(distortion_counts[HEAD_CONTEXT_COUNT:])
        return self._replace(
            log_fertilities=np.log(_estimate_distributions(fertility_counts)),
            distortions=np.concatenate([head_distortions, non_head_distortions]),
        )

    def reindex_words(self, source_id_map: WordIdMap, target_id_map: WordIdMap) -> "FertilityModel":
        return self._replace(
            log_fertilities=self.log_fertilities[source_id_map],
            source_classes=self.source_classes[source_id_map],
            target_classes=self.target_classes[target_id_map],
        )

    def serialize(self) -> tuple[str, dict[str, np.typing.ArrayLike]]:
        _, hmm_arrays = self.hmm.serialize()
        return "Fertility", {
            "number": self.model_number,
            **hmm_arrays,
            "log_fertilities": self.log_fertilities,
            "distances": self.distortions,
            "given_classes": self.source_classes,
            "classes": self.target_classes,
        }

    @classmethod
    def deserialize(cls, arrays: Arrays) -> "FertilityModel":
        return cls(
            model_number=int(arrays["number"]),
            hmm=Hmm.deserialize(arrays),
            log_fertilities=np.array(arrays["log_fertilities"]),
            distortions=np.array(arrays["distances"]),
            source_classes=np.array(arrays["given_classes"]),
            target_classes=np.array(arrays["classes"]),
        )


def initialize_fertility_models(
    previous_models: Sequence[AlignmentModel], model_number: int, texts: tuple[EncodedText, EncodedText]
) -> list[FertilityModel]:
    """Creates the models of both directions from the HMMs or the fertility models of the previous stage."""
    distances = np.arange(-MAX_DISTORTION, MAX_DISTORTION + 1)
    initial_distortions = np.tile(_normalize_rows(1 / (1 + np.abs(distances - 1)) ** 2), (CONTEXT_COUNT, 1))
    initial_log_fertilities = np.log(_normalize_rows(np.append(0.2, 0.2 ** np.arange(FERTILITY_COUNT - 1))))
    word_classes_by_side = []
    if isinstance(previous_models[0], Hmm):
        word_classes_by_side = [np.append(cluster_words(text, WORD_CLASS_COUNT), np.int32(0)) for text in texts]

    models = []
    for direction, previous_model in enumerate(previous_models):
        if isinstance(previous_model, FertilityModel):
            # Model 3 measures distances from the diagonal, so its distortions do not apply to Models 4 and 5.
            distortions = initial_distortions if previous_model.model_number == 3 else previous_model.distortions
            model = previous_model._replace(model_number=model_number, distortions=distortions)
        else:
            assert isinstance(previous_model, Hmm)  # `parse_schedule` guarantees it.
            model = FertilityModel(
                model_number=model_number,
                hmm=previous_model,
                log_fertilities=np.tile(initial_log_fertilities, (len(word_classes_by_side[direction]), 1)),
                distortions=initial_distortions,
                source_classes=word_classes_by_side[direction],
                target_classes=word_classes_by_side[1 - direction],
            )
        models.append(model)
    return models


def _normalize_rows(counts: Float[np.ndarray, "*rows columns"]) -> Float[np.ndarray, "*rows columns"]:
    return counts / counts.sum(-1, keepdims=True)


def _estimate_distributions(counts: Float[np.ndarray, "rows columns"]) -> Float[np.ndarray, "rows columns"]:
    """Normalises each row after smoothing it towards the pooled distribution of all rows."""
    pooled_distribution = _normalize_rows(counts.sum(0) + 0.1)
    return _normalize_rows(counts + _SMOOTHING_PRIOR_COUNT * pooled_distribution)
