"""A source-filter synthesizer of speech that is hard enough for a broken training stage to cause word errors.

Words share their phones and form minimal pairs. Formants move gradually between phones, so that context matters. Each
speaker has a vocal tract length, a pitch and a channel, and each phone has a random duration and formant error.
"""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d

SAMPLE_RATE = 8000
HOP_LENGTH_SAMPLES = 80


class Phone(NamedTuple):
    formants_hz: tuple[int, int, int]
    voicing: float  # The fraction of the source that is periodic. The rest is noise.
    amplitude: float


PHONES = {
    "AA": Phone((730, 1090, 2440), 1.0, 1.0),
    "AH": Phone((620, 1220, 2400), 1.0, 0.9),
    "EH": Phone((530, 1840, 2480), 1.0, 0.9),
    "IH": Phone((400, 2000, 2550), 1.0, 0.8),
    "IY": Phone((280, 2290, 2950), 1.0, 0.8),
    "M": Phone((270, 1000, 2200), 1.0, 0.45),
    "N": Phone((270, 1500, 2500), 1.0, 0.45),
    "S": Phone((1900, 2900, 3400), 0.0, 0.45),
    "SH": Phone((1600, 2300, 2900), 0.0, 0.5),
}
WORDS = {
    "SAW": ["S", "AA"],
    "SHAH": ["SH", "AA"],
    "SEE": ["S", "IY"],
    "SHE": ["SH", "IY"],
    "ME": ["M", "IY"],
    "KNEE": ["N", "IY"],
    "MESS": ["M", "EH", "S"],
    "MISS": ["M", "IH", "S"],
    "MOSS": ["M", "AA", "S"],
    "MUSH": ["M", "AH", "SH"],
    "SUN": ["S", "AH", "N"],
    "SIN": ["S", "IH", "N"],
    "MEN": ["M", "EH", "N"],
}
LEXICON = {word: " ".join(phones) for word, phones in WORDS.items()}  # As `Recogniser.fit` takes it.

_FREQUENCIES_HZ = np.fft.rfftfreq(2 * HOP_LENGTH_SAMPLES, 1 / SAMPLE_RATE)
_BANDWIDTHS_HZ = np.array([110, 140, 180])
_FORMANT_JITTER = 0.04
_COARTICULATION_FRAMES = 1.5


def get_vocal_tract_scale(speaker):
    """Returns the factor, from 0.87 to 1.13, by which a speaker's formants differ from those in `PHONES`."""
    golden_ratio = (1 + 5**0.5) / 2  # Its multiples spread any run of speaker indices evenly.
    return 0.87 + 0.26 * ((0.5 + speaker * golden_ratio) % 1)


def synthesize_utterance(rng, words, speaker=0, *, noise_level=0.01, is_gated=False, lexicon=WORDS):
    """Synthesizes words with a pause before, between and after them.

    Args:
        rng: A NumPy generator for the durations, the formant errors and the noise.
        words: Keys of `lexicon`.
        speaker: A non-negative integer that determines the voice.
        noise_level: The standard deviation of the added white noise. That of a vowel is about 0.1.
        is_gated: Makes the pauses digital silence.
        lexicon: The phones of each word.

    Returns:
        The samples at `SAMPLE_RATE`, and the start of each word in seconds.
    """
    segments = [np.zeros(15 * HOP_LENGTH_SAMPLES)]
    word_starts = []
    for word in words:
        word_starts.append(sum(map(len, segments)) / SAMPLE_RATE)
        segments.append(_synthesize_word(rng, [PHONES[name] for name in lexicon[word]], speaker))
        segments.append(np.zeros(rng.integers(5, 13) * HOP_LENGTH_SAMPLES))
    samples = np.concatenate(segments)
    noise = noise_level * rng.normal(size=len(samples))
    if is_gated:
        noise[samples == 0] = 0
    return samples + noise, word_starts


def _synthesize_word(rng, phones, speaker):
    """Filters a pulse train and noise frame by frame, and joins the frames by overlap-add."""
    speaker_rng = np.random.default_rng(speaker)
    pitch_period = speaker_rng.integers(45, 85)
    channel_response = np.exp(speaker_rng.uniform(-0.5, 0.5) * np.cos(np.pi * _FREQUENCIES_HZ / _FREQUENCIES_HZ[-1]))

    frame_counts = rng.integers(5, 13, len(phones))
    targets_hz = get_vocal_tract_scale(speaker) * np.array([phone.formants_hz for phone in phones])
    targets_hz *= 1 + _FORMANT_JITTER * rng.normal(size=targets_hz.shape)
    formants_hz = gaussian_filter1d(np.repeat(targets_hz, frame_counts, 0), _COARTICULATION_FRAMES, axis=0)
    formant_distances = (_FREQUENCIES_HZ[:, None] - formants_hz[:, None]) / _BANDWIDTHS_HZ
    spectral_envelopes = channel_response * (1 / (1 + formant_distances**2)).sum(-1)

    sample_count = (frame_counts.sum() + 1) * HOP_LENGTH_SAMPLES
    pulses = np.sqrt(pitch_period) * (np.arange(sample_count) % pitch_period == 0)
    aspiration = rng.normal(size=sample_count)
    window = np.hanning(2 * HOP_LENGTH_SAMPLES + 1)[:-1]
    samples = np.zeros(sample_count)
    for frame_index, phone_index in enumerate(np.repeat(np.arange(len(phones)), frame_counts)):
        phone = phones[phone_index]
        sample_slice = slice(frame_index * HOP_LENGTH_SAMPLES, (frame_index + 2) * HOP_LENGTH_SAMPLES)
        excitation = phone.voicing * pulses[sample_slice] + (1 - phone.voicing) * aspiration[sample_slice]
        samples[sample_slice] += (
            0.2 * phone.amplitude * np.fft.irfft(np.fft.rfft(window * excitation) * spectral_envelopes[frame_index])
        )
    return samples


class SyntheticCorpus(NamedTuple):
    recordings: list[tuple[np.ndarray, int]]
    transcripts: list[list[str]]
    speakers: list[int]
    word_starts: list[list[float]]


def synthesize_corpus(speakers, utterances_per_speaker=6, **options):
    """Synthesizes random sentences of four words. `options` are the keywords of `synthesize_utterance`."""
    corpus = SyntheticCorpus([], [], [], [])
    for speaker in speakers:
        rng = np.random.default_rng([1, speaker])
        for _ in range(utterances_per_speaker):
            words = rng.choice(list(WORDS), 4).tolist()
            samples, word_starts = synthesize_utterance(rng, words, speaker, **options)
            corpus.recordings.append((samples, SAMPLE_RATE))
            corpus.transcripts.append(words)
            corpus.speakers.append(speaker)
            corpus.word_starts.append(word_starts)
    return corpus
