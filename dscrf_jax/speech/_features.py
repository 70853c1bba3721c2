"""Feature normalization that needs no transcript: per-speaker CMN, VTLN, and deltas or LDA with MLLT.

Cepstral mean normalization (CMN) is the mean half of CMVN. Variances are not normalized.
"""

import dataclasses
import functools

import numpy as np
from jaxtyping import Float

from dscrf_jax import batching, generative, optim
from dscrf_jax.features import FrontEnd, deltas
from dscrf_jax.generative import Mixtures, Projection
from dscrf_jax.speech._utterances import FrameMatrix, Utterances

VTLN_WARP_FACTORS = np.linspace(0.86, 1.14, 15)

_VTLN_ITERATIONS = 3
_VTLN_MAX_COMPONENTS = 64
_VTLN_FRAMES_PER_COMPONENT = 200
_VTLN_MAX_FRAMES_PER_SPEAKER = 1024
_MAX_DIM_FOR_DELTAS = 24  # Wider precomputed features already include deltas, or are filter banks.


@dataclasses.dataclass(frozen=True)
class FeatureNormalizer:
    """Converts cepstra to the input of the acoustic model.

    Attributes:
        front_end: The front end that computes the cepstra, or None for precomputed features.
        vtln_gmm: A GMM of warped cepstra. Each speaker gets the warp that is most likely under it. None disables VTLN.
        projection: LDA and MLLT over spliced frames. If it is None, first and second deltas are appended instead.
    """

    front_end: FrontEnd | None
    vtln_gmm: Mixtures | None = None
    projection: Projection | None = None

    def __call__(self, utterances: Utterances) -> Utterances:
        """Normalizes each speaker, and adds the temporal context."""
        static_features = self.normalize_speakers(utterances)
        add_context = self.projection or _append_deltas
        return Utterances(list(map(add_context, static_features.frames)), static_features.speaker_ids)

    def normalize_speakers(self, utterances: Utterances) -> Utterances:
        """Applies CMN and, if it is enabled, VTLN."""

        def normalize_speaker(_speaker_id: int, speaker_frames: list[FrameMatrix]) -> list[FrameMatrix]:
            all_frames = np.concatenate(speaker_frames)
            mean = all_frames.mean(0)
            if self.vtln_gmm is None:
                return [frames - mean for frames in speaker_frames]
            warp_matrices = _get_warp_matrices(self.front_end)
            warp_matrix = warp_matrices[_select_warp_index(self.vtln_gmm, warp_matrices, all_frames - mean)]
            return [(frames - mean) @ warp_matrix for frames in speaker_frames]

        return utterances.map_speakers(normalize_speaker)

    def fit_vtln(self, utterances: Utterances, seed: int) -> "FeatureNormalizer":
        """Alternates between estimating the VTLN GMM and the speakers' warps, and returns the normalizer with it."""

        def update_gmm(normalizer: FeatureNormalizer, _iteration: int) -> tuple[FeatureNormalizer, optim.Metrics]:
            features = normalizer.normalize_speakers(utterances)
            speaker_samples = [
                _sample_speech_frames(np.concatenate(features.select(indices).frames))
                for indices in features.group_by_speaker().values()
            ]
            frames = np.concatenate(speaker_samples)
            component_count = int(np.clip(len(frames) // _VTLN_FRAMES_PER_COMPONENT, 1, _VTLN_MAX_COMPONENTS))
            gmm, _ = generative.fit_mixtures(
                frames, components=component_count, start=normalizer.vtln_gmm, rounds=optim.Rounds(5, 0), seed=seed
            )
            return dataclasses.replace(normalizer, vtln_gmm=gmm), {}

        normalizer, _ = optim.run_loop(update_gmm, self, description="VTLN", max_iterations=_VTLN_ITERATIONS)
        return normalizer


@functools.cache
def _get_warp_matrices(front_end: FrontEnd) -> Float[np.ndarray, "warps dim dim"]:
    """Returns the linear map of the cepstra for each of `VTLN_WARP_FACTORS`."""
    return np.array(list(map(front_end.warping, VTLN_WARP_FACTORS)), np.float32)


def _select_warp_index(gmm: Mixtures, warp_matrices: Float[np.ndarray, "warps dim dim"], frames: FrameMatrix) -> int:
    """Returns the warp that maximizes the likelihood of one speaker's frames, including the Jacobian."""
    speech_frames = _sample_speech_frames(frames)
    block_size = batching.choose_block_size(len(speech_frames), _VTLN_MAX_FRAMES_PER_SPEAKER)
    warped_frames = batching.pad_rows(speech_frames, 0, block_size) @ warp_matrices
    log_likelihoods = np.asarray(gmm.scores(warped_frames))[:, : len(speech_frames), 0].mean(1)
    return int(np.argmax(log_likelihoods + np.linalg.slogdet(warp_matrices).logabsdet))


def _sample_speech_frames(frames: FrameMatrix) -> Float[np.ndarray, "sampled_time dim"]:
    """Subsamples the frames above the median energy. This simple VAD drops pauses, which do not inform VTLN."""
    log_energies = frames[:, 0]
    speech_frames = frames[log_energies >= np.median(log_energies)]
    return speech_frames[:: batching.ceil_div(len(speech_frames), _VTLN_MAX_FRAMES_PER_SPEAKER)]


def _append_deltas(frames: FrameMatrix) -> Float[np.ndarray, "time output_dim"]:
    if frames.shape[1] > _MAX_DIM_FOR_DELTAS:
        return frames
    first_deltas = deltas(frames)
    return np.concatenate([frames, first_deltas, deltas(first_deltas)], 1)
