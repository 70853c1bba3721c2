"""The training stages. The first builds an acoustic model from a flat start, and each later one refines it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from dscrf_jax import criteria, generative, optim
from dscrf_jax.errors import InputError
from dscrf_jax.generative import Mixtures, Projection
from dscrf_jax.speech._acoustic_model import AcousticModel, create_gmm_scorer, get_default_lm_scale
from dscrf_jax.speech._adaptation import apply_fmllr, estimate_mllt, gather_aligned_frames
from dscrf_jax.speech._alignment import HmmTopology, StatePath, compute_occupancies
from dscrf_jax.speech._corpus import Corpus
from dscrf_jax.speech._discriminative import refine_gmms
from dscrf_jax.speech._features import FeatureNormalizer
from dscrf_jax.speech._hybrid import fit_hybrid_model
from dscrf_jax.speech._lattice import Weights
from dscrf_jax.speech._lexicon import STATES_PER_PHONE
from dscrf_jax.speech._state_tying import TyingTree, grow_tying_tree
from dscrf_jax.speech._utterances import FrameMatrix, Utterances

_COVARIANCE_FORM = generative.Form(floor=0.01)
_EM_SETTINGS = optim.Rounds(4, 0)
_FRAMES_PER_GAUSSIAN = 40
_MAX_COMPONENTS = 16

_FLAT_START_FRAMES = 100_000
_FLAT_START_ITERATIONS = 6
_FLAT_START_MIN_POSTERIOR = 0.05
_FLAT_START_SELF_LOOP_PROB = 0.7
# The maximum number of components per senone at each iteration of Viterbi training.
_MONOPHONE_MIXUP_SCHEDULE = (1, 1, 2, 4, 8, _MAX_COMPONENTS, _MAX_COMPONENTS)
_TRIPHONE_MIXUP_SCHEDULE = (_MAX_COMPONENTS // 4, _MAX_COMPONENTS)
_SELF_TRAINING_MIXUP_SCHEDULE = (_MAX_COMPONENTS, _MAX_COMPONENTS)
_SENONES_PER_SQRT_FRAMES = 0.5

_LDA_CONTEXT_FRAMES = 4  # On each side.
_LDA_MAX_DIM = 40
_MLLT_ITERATIONS = 3
_SAT_ITERATIONS = 3

# Interpolation from fMLLR features (0) to unadapted ones (1). A negative factor over-adapts.
_FMLLR_AUGMENTATION_FACTORS = (0.0, 1.0, -0.7)
_MAX_AUGMENTED_FRAMES = 10**6

type _SatState = tuple[AcousticModel, Utterances, list[StatePath]]  # The model, the fMLLR features and their paths.


def train_monophones(corpus: Corpus, normalizer: FeatureNormalizer) -> AcousticModel:
    """Trains context-independent phones: Baum-Welch from a flat start, then Viterbi training with mixture splitting."""
    features = normalizer(corpus.utterances)
    model = run_flat_start(corpus, normalizer, features, _FLAT_START_FRAMES, _FLAT_START_ITERATIONS)
    return run_viterbi_training(corpus, model, features, _MONOPHONE_MIXUP_SCHEDULE)


def train_triphones(corpus: Corpus, model: AcousticModel) -> AcousticModel:
    """Trains word-internal triphones, tied by a decision tree."""
    features, paths = corpus.align(model)
    return _train_tied_triphones(corpus, model.normalizer, features, paths)


def train_lda_mllt(corpus: Corpus, model: AcousticModel) -> AcousticModel:
    """Replaces the deltas by LDA over spliced frames, followed by MLLT, and retrains the triphones."""
    _, paths = corpus.align(model)
    return _train_on_lda_features(corpus, model.normalizer, paths)


def train_vtln(corpus: Corpus, model: AcousticModel) -> AcousticModel:
    """Adds vocal tract length normalization, and retrains the LDA, if there is one, and the triphones."""
    normalizer = model.normalizer.fit_vtln(corpus.utterances, corpus.seed)
    _, paths = corpus.align(model)
    if normalizer.projection is None:
        return _train_tied_triphones(corpus, normalizer, normalizer(corpus.utterances), paths)
    return _train_on_lda_features(corpus, normalizer, paths)


def train_sat(corpus: Corpus, model: AcousticModel) -> AcousticModel:
    """Runs speaker-adaptive training with fMLLR.

    The speaker-independent GMMs for the first decoding pass are estimated from the same paths and the unadapted
    features.
    """
    features = model.normalizer(corpus.utterances)

    def run_iteration(sat_state: _SatState, _iteration: int) -> tuple[_SatState, optim.Metrics]:
        model, adapted_features, paths = sat_state
        adapted_features = apply_fmllr(features, paths, model.gmms, adapted_features)
        model = _reestimate_model(model, adapted_features, paths, _MAX_COMPONENTS, corpus.seed)
        return (model, adapted_features, model.align(adapted_features, corpus.graphs)), {}

    sat_state = (model, *model.adapt_and_align(features, corpus.graphs))
    (model, _, paths), _ = optim.run_loop(run_iteration, sat_state, description="SAT", max_iterations=_SAT_ITERATIONS)
    speaker_independent_model = _reestimate_model(model, features, paths, 1, corpus.seed)
    return dataclasses.replace(model, speaker_independent_gmms=speaker_independent_model.gmms)


def train_on_pseudo_labels(corpus: Corpus, model: AcousticModel) -> AcousticModel:
    """Retrains the GMMs, given a corpus to which confidently decoded untranscribed utterances were added."""
    if model.speaker_independent_gmms is not None:
        return train_sat(corpus, model)
    return run_viterbi_training(corpus, model, model.normalizer(corpus.utterances), _SELF_TRAINING_MIXUP_SCHEDULE)


def train_discriminatively(criterion: criteria.Criterion, corpus: Corpus, model: AcousticModel) -> AcousticModel:
    """Refines the GMMs by MMI or MCE."""
    features = model.adapt_features(model.normalizer(corpus.utterances), corpus.graphs)
    return refine_gmms(model, features, corpus.transcripts, corpus.lexicon, criterion)


def enable_mllr(_corpus: Corpus, model: AcousticModel) -> AcousticModel:
    """Enables the MLLR decoding pass, which needs no training."""
    return dataclasses.replace(model, uses_mllr=True)


def train_hybrid(corpus: Corpus, model: AcousticModel) -> AcousticModel:
    """Trains the deep CRF on the alignments of the GMMs.

    A small corpus is augmented with unadapted and over-adapted fMLLR features, because the transforms of test speakers
    are estimated with errors.
    """
    unadapted_features = model.normalizer(corpus.utterances)
    features, paths = model.adapt_and_align(unadapted_features, corpus.graphs)
    copy_count = 1
    if model.speaker_independent_gmms is not None:
        copy_count = max(1, _MAX_AUGMENTED_FRAMES // features.lengths.sum())
    augmentation_factors = _FMLLR_AUGMENTATION_FACTORS[:copy_count]
    augmented_frames = [
        adapted_frames + factor * (unadapted_frames - adapted_frames)
        for factor in augmentation_factors
        for adapted_frames, unadapted_frames in zip(features.frames, unadapted_features.frames, strict=True)
    ]
    hybrid_model = fit_hybrid_model(
        augmented_frames, paths * len(augmentation_factors), model.topology.tree.senone_count, corpus.seed
    )
    decoding_weights = Weights(get_default_lm_scale(hybrid_model.interpolation_weight))
    return dataclasses.replace(model, hybrid=hybrid_model, final_pass_weights=decoding_weights)


# The stages after `monophones`, in the order in which they run.
REFINEMENT_STAGES: dict[str, Callable[[Corpus, AcousticModel], AcousticModel]] = {
    "triphones": train_triphones,
    "lda": train_lda_mllt,
    "vtn": train_vtln,
    "sat": train_sat,
    "untranscribed": train_on_pseudo_labels,
    "mmi": functools.partial(train_discriminatively, criteria.mmi),
    "mce": functools.partial(train_discriminatively, criteria.mce),
    "mllr": enable_mllr,
    "crf": train_hybrid,
}


def _create_flat_gmms(frames: FrameMatrix, senone_count: int) -> Mixtures:
    """Gives every senone the global Gaussian of the frames."""
    global_gmm, _ = generative.fit_mixtures(frames)
    gmm_arrays = (global_gmm.log_weights, global_gmm.means, global_gmm.covariances)
    return Mixtures(*(np.repeat(array, senone_count, 0) for array in gmm_arrays))


def run_flat_start(
    corpus: Corpus, normalizer: FeatureNormalizer, features: Utterances, max_frames: int, iteration_count: int
) -> AcousticModel:
    """Runs Baum-Welch on the shortest utterances. Silence starts from the first and last frames of the recordings."""
    tree = TyingTree.create_monophone_tree(len(corpus.lexicon.phones))
    topology = HmmTopology(tree, np.full(tree.senone_count, _FLAT_START_SELF_LOOP_PROB))
    length_order = np.argsort(features.lengths, kind="stable")
    subset_indices = length_order[: 1 + np.searchsorted(np.cumsum(features.lengths[length_order]), max_frames)]
    subset_features = features.select(subset_indices)
    graphs = [corpus.graphs[index] for index in subset_indices]
    subset_frames = np.concatenate(subset_features.frames)
    edge_frames = np.concatenate([frames[:: max(1, len(frames) - 1)] for frames in features.frames])
    initial_gmms = _create_flat_gmms(subset_frames, topology.tree.senone_count)
    initial_gmms.means[:STATES_PER_PHONE] = edge_frames.mean(0)

    def run_iteration(gmms: Mixtures, _iteration: int) -> tuple[Mixtures, optim.Metrics]:
        frame_indices, senones, posteriors = compute_occupancies(
            graphs,
            subset_features.lengths,
            create_gmm_scorer(gmms, subset_features),
            topology,
            _FLAT_START_MIN_POSTERIOR,
        )
        gmms, _ = generative.fit_mixtures(
            subset_frames[frame_indices],
            senones,
            form=_COVARIANCE_FORM,
            start=gmms,
            weights=posteriors,
            rounds=optim.Rounds(1, 0),
        )
        return gmms, {}

    gmms, _ = optim.run_loop(run_iteration, initial_gmms, description="Baum-Welch", max_iterations=iteration_count)
    return AcousticModel(normalizer, topology, gmms)


def run_viterbi_training(
    corpus: Corpus, model: AcousticModel, features: Utterances, mixup_schedule: Sequence[int]
) -> AcousticModel:
    """Realigns and re-estimates once for each component count in `mixup_schedule`."""

    def run_iteration(model: AcousticModel, iteration: int) -> tuple[AcousticModel, optim.Metrics]:
        paths = model.align(features, corpus.graphs)
        return _reestimate_model(model, features, paths, mixup_schedule[iteration - 1], corpus.seed), {}

    model, _ = optim.run_loop(run_iteration, model, description="Viterbi training", max_iterations=len(mixup_schedule))
    return model


def _reestimate_model(
    model: AcousticModel, features: Utterances, paths: Sequence[StatePath], max_components: int, seed: int
) -> AcousticModel:
    """Estimates the GMMs and the transitions from fixed paths.

    A senone is split up to `max_components`, as far as it has enough frames. It never loses components.
    """
    frames, senones = gather_aligned_frames(features, paths)
    if not len(senones):
        raise InputError("no utterance can be aligned: each needs at least three frames per phone")
    senone_count = model.topology.tree.senone_count
    frame_counts = np.bincount(senones, minlength=senone_count)
    self_loop_senones = np.concatenate([path.senones[1:][np.diff(path.nodes) == 0] for path in paths])
    self_loop_probs = (np.bincount(self_loop_senones, minlength=senone_count) + 1) / (frame_counts + 2)
    gmms, _ = generative.fit_mixtures(
        frames,
        senones,
        components=np.clip(frame_counts // _FRAMES_PER_GAUSSIAN, 1, max_components),
        form=_COVARIANCE_FORM,
        start=model.gmms,
        rounds=_EM_SETTINGS,
        seed=seed,
    )
    return dataclasses.replace(model, gmms=gmms, topology=HmmTopology(model.topology.tree, self_loop_probs))


def _train_tied_triphones(
    corpus: Corpus, normalizer: FeatureNormalizer, features: Utterances, paths: Sequence[StatePath]
) -> AcousticModel:
    """Grows a new tree and trains new GMMs, starting from the paths of another model."""
    frames, _ = gather_aligned_frames(features, paths)
    path_contexts = [graph.contexts[path.nodes] for graph, path in zip(corpus.graphs, paths, strict=True)]
    max_senones = int(_SENONES_PER_SQRT_FRAMES * len(frames) ** 0.5)
    tree = grow_tying_tree(frames, np.concatenate(path_contexts), len(corpus.lexicon.phones), max_senones)
    converted_paths = [
        path._replace(senones=tree.find_senones(contexts)) for path, contexts in zip(paths, path_contexts, strict=True)
    ]
    topology = HmmTopology(tree, np.zeros(tree.senone_count))
    model = AcousticModel(normalizer, topology, _create_flat_gmms(frames, tree.senone_count))
    model = _reestimate_model(model, features, converted_paths, 1, corpus.seed)
    return run_viterbi_training(corpus, model, features, _TRIPHONE_MIXUP_SCHEDULE)


def _train_on_lda_features(corpus: Corpus, normalizer: FeatureNormalizer, paths: Sequence[StatePath]) -> AcousticModel:
    """Estimates LDA and MLLT from the paths of another model, and trains tied triphones on the result."""
    static_features = normalizer.normalize_speakers(corpus.utterances)
    projection = _estimate_lda_mllt(static_features, paths)
    features = Utterances(list(map(projection, static_features.frames)), static_features.speaker_ids)
    return _train_tied_triphones(corpus, dataclasses.replace(normalizer, projection=projection), features, paths)


def _estimate_lda_mllt(static_features: Utterances, paths: Sequence[StatePath]) -> Projection:
    """Estimates LDA with the senones as classes, and composes it with MLLT."""
    path_senones = [path.senones for path in paths]
    aligned_frames = [frames[: len(path.senones)] for frames, path in zip(static_features.frames, paths, strict=True)]
    senones = np.concatenate(path_senones)
    spliced_dim = aligned_frames[0].shape[1] * (2 * _LDA_CONTEXT_FRAMES + 1)
    output_dim = min(_LDA_MAX_DIM, spliced_dim, len(np.unique(senones)) - 1)

    def compose_with_mllt(projection: Projection, _iteration: int) -> tuple[Projection, optim.Metrics]:
        frames = np.concatenate(list(map(projection, aligned_frames)))
        gmms, _ = generative.fit_mixtures(frames, senones, form=_COVARIANCE_FORM, rounds=optim.Rounds(0))
        mllt_matrix = estimate_mllt(gmms, frames, senones).T
        return projection.replace(matrix=projection.matrix @ mllt_matrix, offset=projection.offset @ mllt_matrix), {}

    lda_projection = generative.lda(aligned_frames, path_senones, output_dim, _LDA_CONTEXT_FRAMES)
    projection, _ = optim.run_loop(
        compose_with_mllt, lda_projection, description="MLLT", max_iterations=_MLLT_ITERATIONS
    )
    return projection
