"""The complete acoustic model: scoring and aligning with it, and its saved form."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np

from dscrf_jax import batching, jit
from dscrf_jax.errors import import_optional
from dscrf_jax.estimators import params_from_arrays, params_to_arrays
from dscrf_jax.generative import Mixtures, Projection
from dscrf_jax.serialization import Arrays, Description, from_json, prefix_arrays, select_arrays, to_json
from dscrf_jax.speech._adaptation import apply_fmllr
from dscrf_jax.speech._alignment import (
    AcousticScores,
    HmmTopology,
    Scorer,
    StatePath,
    TranscriptGraph,
    find_viterbi_paths,
)
from dscrf_jax.speech._features import FeatureNormalizer
from dscrf_jax.speech._hybrid import HybridModel
from dscrf_jax.speech._lattice import Weights
from dscrf_jax.speech._state_tying import TyingTree
from dscrf_jax.speech._utterances import Utterances

_DEFAULT_WEIGHTS = Weights()
_GAUSSIAN_SCORES_PER_BLOCK = 2**20
_HYBRID_SCORE_RANGE = 0.25  # The dynamic range of the hybrid model's scores, relative to that of the GMM scores.
_FMLLR_ITERATIONS = 2

_compute_gmm_scores = jit.quick_jit(Mixtures.scores)


@dataclasses.dataclass(frozen=True)
class AcousticModel:
    """A GMM-HMM with its feature pipeline and optional refinements. Each training stage returns a new one.

    Attributes:
        normalizer: Converts cepstra to features.
        topology: The state tying and the transition probabilities.
        gmms: One GMM per senone. After speaker-adaptive training, they expect fMLLR features.
        speaker_independent_gmms: After speaker-adaptive training, the GMMs of the first pass. Otherwise None.
        uses_mllr: Whether an additional decoding pass adapts the means by MLLR.
        hybrid: The deep CRF whose scores are interpolated with those of the GMMs in the final pass, or None.
        final_pass_weights: The LM scale and word penalty of the final decoding pass.
        adaptation_pass_weights: Those of the earlier passes.
    """

    normalizer: FeatureNormalizer
    topology: HmmTopology
    gmms: Mixtures
    speaker_independent_gmms: Mixtures | None = None
    uses_mllr: bool = False
    hybrid: HybridModel | None = None
    final_pass_weights: Weights = _DEFAULT_WEIGHTS
    adaptation_pass_weights: Weights = _DEFAULT_WEIGHTS

    def align(
        self, features: Utterances, graphs: Sequence[TranscriptGraph], gmms: Mixtures | None = None
    ) -> list[StatePath]:
        """Finds the Viterbi paths of features as they are, under `gmms` or by default `self.gmms`."""
        return find_viterbi_paths(
            graphs, features.lengths, create_gmm_scorer(gmms or self.gmms, features), self.topology
        )

    def adapt_features(self, features: Utterances, graphs: Sequence[TranscriptGraph]) -> Utterances:
        """Applies fMLLR, supervised by the transcripts, if the model had speaker-adaptive training."""
        if self.speaker_independent_gmms is None:
            return features
        paths = self.align(features, graphs, self.speaker_independent_gmms)
        adapted_features = features
        for _ in range(_FMLLR_ITERATIONS):
            adapted_features = apply_fmllr(features, paths, self.gmms, adapted_features)
        return adapted_features

    def adapt_and_align(
        self, features: Utterances, graphs: Sequence[TranscriptGraph]
    ) -> tuple[Utterances, list[StatePath]]:
        """Returns the features that `gmms` expects, and their Viterbi paths."""
        adapted_features = self.adapt_features(features, graphs)
        return adapted_features, self.align(adapted_features, graphs)


def limit_blas_threads() -> contextlib.AbstractContextManager[object]:
    """Limits BLAS to one thread. NumPy's products are small here, and idle threads spin on cores that JAX needs."""
    return import_optional("threadpoolctl", "speech").threadpool_limits(1, "blas")


def get_default_lm_scale(hybrid_weight: float) -> float:
    """Returns an LM scale that suits acoustic scores in which the hybrid model has this interpolation weight."""
    return _DEFAULT_WEIGHTS.scale * (1 - hybrid_weight + _HYBRID_SCORE_RANGE * hybrid_weight)


def create_gmm_scorer(gmms: Mixtures, features: Utterances) -> Scorer:
    """Returns a function from utterance indices to their log-likelihoods under each senone."""
    score_block = functools.partial(_compute_gmm_scores, jax.device_put(gmms))
    max_rows = batching.round_up_to_bucket(_GAUSSIAN_SCORES_PER_BLOCK // gmms.log_weights.size + 1, minimum=16)

    def score_utterances(utterance_indices: Sequence[int]) -> list[AcousticScores]:
        batch = features.select(utterance_indices)
        scores = batching.map_rows(score_block, np.concatenate(batch.frames), max_rows=max_rows, description="scoring")
        return batching.split_sequences(scores, batch.lengths)

    return score_utterances


def serialize_acoustic_model(model: AcousticModel) -> tuple[Description, Arrays]:
    """Converts a model to JSON values and named arrays. The string literals are part of the saved format."""
    tree = model.topology.tree
    projection = model.normalizer.projection
    description: Description = {
        "front_end": to_json(model.normalizer.front_end),
        "window": None if projection is None else projection.window,
        "mllr": model.uses_mllr,
        "hybrid": None,
        "weights": [
            [weights.scale, weights.penalty] for weights in (model.final_pass_weights, model.adaptation_pass_weights)
        ],
    }
    topology_arrays = {
        "sides": tree.context_columns,
        "questions": tree.questions,
        "children": tree.children,
        "stays": model.topology.self_loop_probs,
    }
    arrays = prefix_arrays("topology", topology_arrays)
    arrays |= _serialize_gmms("mixtures", model.gmms)
    arrays |= _serialize_gmms("unadapted", model.speaker_independent_gmms)
    arrays |= _serialize_gmms("warper", model.normalizer.vtln_gmm)
    if projection is not None:
        arrays |= prefix_arrays("projection", {"matrix": projection.matrix, "offset": projection.offset})
    if model.hybrid is not None:
        description["hybrid"] = {"spec": to_json(model.hybrid.spec), "share": model.hybrid.interpolation_weight}
        arrays |= prefix_arrays("hybrid", {"scale": model.hybrid.feature_std, "log_priors": model.hybrid.log_priors})
        arrays |= prefix_arrays("stack", params_to_arrays(model.hybrid.params))
    return description, {key: np.array(array) for key, array in arrays.items()}


def deserialize_acoustic_model(description: Description, arrays: Arrays) -> AcousticModel:
    """Inverts `serialize_acoustic_model`."""
    projection = None
    if "projection-matrix" in arrays:
        projection = Projection(arrays["projection-matrix"], arrays["projection-offset"], window=description["window"])
    hybrid = None
    if description["hybrid"]:
        spec = from_json(description["hybrid"]["spec"])
        hybrid = HybridModel(
            spec=spec,
            params=params_from_arrays(select_arrays("stack", arrays), spec),
            feature_std=arrays["hybrid-scale"],
            log_priors=arrays["hybrid-log_priors"],
            interpolation_weight=description["hybrid"]["share"],
        )
    vtln_gmm = _deserialize_gmms("warper", arrays) if "warper-means" in arrays else None
    tree = TyingTree(arrays["topology-sides"], arrays["topology-questions"], arrays["topology-children"])
    final_pass_weights, adaptation_pass_weights = (Weights(scale, penalty) for scale, penalty in description["weights"])
    return AcousticModel(
        normalizer=FeatureNormalizer(from_json(description["front_end"]), vtln_gmm, projection),
        topology=HmmTopology(tree, arrays["topology-stays"]),
        gmms=_deserialize_gmms("mixtures", arrays),
        speaker_independent_gmms=_deserialize_gmms("unadapted", arrays) if "unadapted-means" in arrays else None,
        uses_mllr=description["mllr"],
        hybrid=hybrid,
        final_pass_weights=final_pass_weights,
        adaptation_pass_weights=adaptation_pass_weights,
    )


def _serialize_gmms(key_prefix: str, gmms: Mixtures | None) -> Arrays:
    if gmms is None:
        return {}
    return prefix_arrays(
        key_prefix, {"log_weights": gmms.log_weights, "means": gmms.means, "covariances": gmms.covariances}
    )


def _deserialize_gmms(key_prefix: str, arrays: Arrays) -> Mixtures:
    gmm_arrays = select_arrays(key_prefix, arrays)
    return Mixtures(gmm_arrays["log_weights"], gmm_arrays["means"], gmm_arrays["covariances"])
