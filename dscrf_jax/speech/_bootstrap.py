"""Trains a first acoustic model on long recordings, of which only the first and last words have known times.

A flat start does not converge on them. This one begins with three classes that differ in energy: silence, consonants
and vowels. It trains on a few seconds, and then on ever longer prefixes. Until there is enough audio, the states of a
phone share one mean, all phones share one variance, and each mean has a prior at that of its class.
"""

import numpy as np
from jaxtyping import Bool, Float, Int

from dscrf_jax import generative, optim
from dscrf_jax.generative import Mixtures
from dscrf_jax.speech._acoustic_model import AcousticModel, create_gmm_scorer
from dscrf_jax.speech._adaptation import gather_aligned_frames
from dscrf_jax.speech._alignment import HmmTopology, TranscriptGraph, build_transcript_graph, compute_occupancies
from dscrf_jax.speech._corpus import Corpus
from dscrf_jax.speech._features import FeatureNormalizer
from dscrf_jax.speech._lexicon import PHONE_COLUMN, SILENCE_PHONE_ID, STATES_PER_PHONE
from dscrf_jax.speech._segmentation import find_segments, select_segments
from dscrf_jax.speech._state_tying import TyingTree
from dscrf_jax.speech._utterances import FrameMatrix, Utterances

# The frames of each recording at each iteration.
_BAUM_WELCH_PREFIX_FRAMES = (512, 512, 1024, 1024, 1024, 2048, 2048, 2048, 2048)
_VITERBI_PREFIX_FRAMES = (2500, 4000, 7000)
_PREFIX_WORD_MARGIN = 1.5
_REVERSED_WORD_SUFFIX = "\t"  # No entry has a tab.
_SILENCE_ENERGY_QUANTILE = 0.15
_VOWEL_ENERGY_QUANTILE = 0.6
_PRIOR_FRAMES = 10.0
_ACOUSTIC_SCALE = 0.3
_SELF_LOOP_PROB = 0.65
_MIN_POSTERIOR = 0.01
_COVARIANCE_FORM = generative.Form("pooled_diagonal", floor=0.01)


def bootstrap_model(features: Corpus, normalizer: FeatureNormalizer) -> AcousticModel:
    """Returns monophones that can segment these recordings. The first feature must be an energy."""
    prior_means = _compute_class_means(np.concatenate(features.utterances.frames), find_vowels(features))
    initial_gmms = _create_gmms(prior_means, features.utterances.frames[0].var(0) + np.finfo(np.float32).eps)
    features = _append_reversed_recordings(features)
    tree = TyingTree.create_monophone_tree(len(features.lexicon.phones))
    topology = HmmTopology(tree, np.full(tree.senone_count, _SELF_LOOP_PROB))

    def run_baum_welch_iteration(gmms: Mixtures, iteration: int) -> tuple[Mixtures, optim.Metrics]:
        frame_count = _BAUM_WELCH_PREFIX_FRAMES[iteration - 1]
        prefixes = Utterances(
            [frames[:frame_count] for frames in features.utterances.frames], features.utterances.speaker_ids
        )
        graphs = [_build_prefix_graph(features, index, frame_count) for index in range(len(prefixes))]
        frame_indices, senones, posteriors = compute_occupancies(
            graphs, prefixes.lengths, create_gmm_scorer(gmms, prefixes), topology, _MIN_POSTERIOR
        )
        return _estimate_gmms(np.concatenate(prefixes.frames)[frame_indices], senones, posteriors, prior_means), {}

    def run_viterbi_iteration(gmms: Mixtures, iteration: int) -> tuple[Mixtures, optim.Metrics]:
        model = AcousticModel(normalizer, topology, gmms)
        segments = select_segments(features, find_segments(features, model, _VITERBI_PREFIX_FRAMES[iteration - 1]))
        frames, senones = gather_aligned_frames(segments.utterances, model.align(segments.utterances, segments.graphs))
        return _estimate_gmms(frames, senones, np.ones(len(senones)), prior_means), {}

    gmms, _ = optim.run_loop(
        run_baum_welch_iteration, initial_gmms, description="Baum-Welch", max_iterations=len(_BAUM_WELCH_PREFIX_FRAMES)
    )
    gmms, _ = optim.run_loop(
        run_viterbi_iteration, gmms, description="Viterbi training", max_iterations=len(_VITERBI_PREFIX_FRAMES)
    )
    return AcousticModel(normalizer, topology, gmms)


def find_vowels(corpus: Corpus) -> Bool[np.ndarray, " phones"]:
    """Classifies the phones by Sukhotin's algorithm, which assumes only that vowels and consonants alternate.

    In a small phone set it can exchange the two classes, so the class that begins most words is taken as consonants.
    """
    phone_count = len(corpus.lexicon.phones)
    adjacency_counts = np.zeros((phone_count, phone_count))
    initial_phone_ids = []
    for word in {word for words in corpus.transcripts for word in words}:
        phone_ids = corpus.lexicon.get_pronunciation_states(word)[0][::STATES_PER_PHONE, PHONE_COLUMN]
        np.add.at(adjacency_counts, (phone_ids[:-1], phone_ids[1:]), 1)
        initial_phone_ids.append(phone_ids[0])
    adjacency_counts += adjacency_counts.T
    np.fill_diagonal(adjacency_counts, 0)
    is_vowel = np.zeros(phone_count, bool)
    while True:
        # How much more often each remaining phone is next to a consonant than next to a vowel.
        margins = np.where(is_vowel, 0, adjacency_counts @ np.where(is_vowel, -1, 1))
        if margins.max() <= 0:
            return ~is_vowel if 2 * is_vowel[initial_phone_ids].sum() > len(initial_phone_ids) else is_vowel
        is_vowel[margins.argmax()] = True


def _compute_class_means(frames: FrameMatrix, is_vowel: Bool[np.ndarray, " phones"]) -> Float[np.ndarray, "phones dim"]:
    """Assigns the quietest frames to silence, the loudest to the vowels, and the others to the consonants."""
    split_indices = [round(len(frames) * quantile) for quantile in (_SILENCE_ENERGY_QUANTILE, _VOWEL_ENERGY_QUANTILE)]
    silence_mean, consonant_mean, vowel_mean = (
        frames[indices].mean(0, float) for indices in np.split(np.argsort(frames[:, 0]), split_indices)
    )
    means = np.where(is_vowel[:, None], vowel_mean, consonant_mean)
    means[SILENCE_PHONE_ID] = silence_mean
    return means


def _append_reversed_recordings(corpus: Corpus) -> Corpus:
    """Adds each recording backwards, so that its end is a prefix too. Tied states have no order."""
    reversed_entries = {
        word + _REVERSED_WORD_SUFFIX: [phones[::-1] for phones in corpus.lexicon.entries[word]]
        for word in {word for words in corpus.transcripts for word in words}
    }
    reversed_transcripts = [[word + _REVERSED_WORD_SUFFIX for word in reversed(words)] for words in corpus.transcripts]
    utterances = corpus.utterances
    return Corpus(
        utterances + Utterances([frames[::-1] for frames in utterances.frames], utterances.speaker_ids),
        corpus.transcripts + reversed_transcripts,
        corpus.lexicon.add_entries(reversed_entries),
        corpus.seed,
    )


def _build_prefix_graph(corpus: Corpus, index: int, frame_count: int) -> TranscriptGraph:
    """Compiles more words than the first frames have at the mean speaking rate. A path may end in any node."""
    words = corpus.transcripts[index]
    word_count = round(_PREFIX_WORD_MARGIN * len(words) * frame_count / len(corpus.utterances.frames[index]))
    return build_transcript_graph(words[:word_count], corpus.lexicon).open_end()


def _estimate_gmms(
    frames: FrameMatrix,
    senones: Int[np.ndarray, " time"],
    weights: Float[np.ndarray, " time"],
    prior_means: Float[np.ndarray, "phones dim"],
) -> Mixtures:
    """Returns the MAP estimate, in which each prior mean counts as `_PRIOR_FRAMES` frames of its phone."""
    phone_gmms, _ = generative.fit_mixtures(
        np.concatenate([frames, prior_means]),
        np.r_[senones // STATES_PER_PHONE, np.arange(len(prior_means))],
        weights=np.r_[weights, np.full(len(prior_means), _PRIOR_FRAMES)],
        form=_COVARIANCE_FORM,
        rounds=optim.Rounds(0),
    )
    return _create_gmms(phone_gmms.means[:, 0], phone_gmms.covariances[0, 0])


def _create_gmms(phone_means: Float[np.ndarray, "phones dim"], variances: Float[np.ndarray, " dim"]) -> Mixtures:
    """Dividing the shared variances by `_ACOUSTIC_SCALE` multiplies the log-likelihoods by it, up to a constant."""
    means = np.repeat(phone_means, STATES_PER_PHONE, 0)[:, None]
    return Mixtures(np.zeros((len(means), 1)), means, np.full(means.shape, variances / _ACOUSTIC_SCALE))
