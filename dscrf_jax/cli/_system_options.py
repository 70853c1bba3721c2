"""The options of the commands for audio, images and translation. The conventions are those of `_options`."""

import dataclasses
from typing import Annotated, Literal

from dscrf_jax.cli._options import (
    ColumnOptions,
    ConfusionPlot,
    DeviceOptions,
    Encoding,
    InputModel,
    JsonOutput,
    OutputModel,
    create_plot_flag,
)
from dscrf_jax.cli._parser import Flag, UsageError
from dscrf_jax.errors import InputError
from dscrf_jax.limits import MAX_PATHS


def _check_flag_dependency(options: object, flag_name: str, required_flag_name: str) -> None:
    if getattr(options, flag_name) and not getattr(options, required_flag_name):
        raise InputError(f"--{flag_name} needs --{required_flag_name}")


# dscrf classify

_RECORDINGS_HELP = "an audio or .npy file, a directory of them, or a TSV or CSV file with a path column"
Recordings = Annotated[str, Flag(_RECORDINGS_HELP, "RECORDINGS", is_positional=True)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassifyTrainOptions(DeviceOptions, ColumnOptions):
    """Trains a classifier that gives each recording or array in a manifest one label, and saves it.

    --train may also be a time series, with one row per step and one label per sequence. The column flags are for that.
    """

    train: Annotated[str, Flag("a TSV or CSV file with the columns path, label and optionally speaker", "MANIFEST")]
    model: OutputModel
    preset: Annotated[
        Literal["default", "paper"], Flag("paper is the model and front end of Yu, Deng and Wang (default: default)")
    ] = "default"
    encoding: Encoding = "utf-8"
    plot: Annotated[str | None, create_plot_flag("the training curves and the states")] = None
    json: JsonOutput = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassifyPredictOptions:
    """Prints the path of each recording, its predicted label and the probability of that label."""

    model: InputModel
    manifest: Recordings
    encoding: Encoding = "utf-8"
    json: JsonOutput = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassifyEvalOptions(ClassifyPredictOptions):
    """Prints the accuracy on a manifest that has a label column."""

    manifest: Annotated[str, Flag("a TSV or CSV file with the columns path and label", "MANIFEST", is_positional=True)]
    plot: ConfusionPlot = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassifyExportOptions:
    """Writes the hidden layers' posteriors for each recording to an .npz archive, keyed by its path."""

    model: InputModel
    manifest: Recordings
    output: Annotated[str, Flag("the .npz file to create", "FILE")]
    encoding: Encoding = "utf-8"


# dscrf image

_IMAGE_SOURCES_HELP = "a manifest of PNG or JPEG files, an IDX file, or an .npz archive"
IdxLabels = Annotated[str | None, Flag("the label file of an IDX file, unless it is named as in MNIST", "FILE")]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageClassifierSettings:
    """The flags that are passed to `ImageClassifier` under their own names."""

    method: Annotated[str | None, Flag("log_linear, neighbours or gaussians (default: log_linear)")] = None
    features: Annotated[str | None, Flag("the pixel features: grey, sobel, rectified or directions")] = None
    warp: Annotated[int | None, Flag("the maximum displacement of a pixel in each direction")] = None
    side: Annotated[int | None, Flag("downscale images to at most N pixels per side (default: 32)")] = None
    window: Annotated[int | None, Flag("the side of a displaced patch; 1 is a single pixel (default: 3)")] = None
    components: Annotated[int | None, Flag("the number of latent components per class (default: 2)")] = None
    tying: Annotated[str | None, Flag("how displacement scores are tied: none, distance or moved (default: none)")] = (
        None
    )
    criterion: Annotated[str | None, Flag("the training criterion: mmi, mce or squared_error (default: mmi)")] = None
    epochs: Annotated[int | None, Flag("the number of epochs; by default, more for fewer images")] = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageTrainOptions(ImageClassifierSettings):
    """Trains a classifier of small images, and saves it."""

    train: Annotated[str, Flag(f"labelled images: {_IMAGE_SOURCES_HELP}", "IMAGES")]
    model: OutputModel
    labels: IdxLabels = None
    encoding: Encoding = "utf-8"
    plot: Annotated[str | None, create_plot_flag("the training curve")] = None
    json: JsonOutput = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImagePredictOptions:
    """Prints each image's path or index, its predicted label and the probability of that label."""

    model: InputModel
    images: Annotated[str, Flag(_IMAGE_SOURCES_HELP, "IMAGES", is_positional=True)]
    labels: IdxLabels = None
    encoding: Encoding = "utf-8"
    json: JsonOutput = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageEvalOptions(ImagePredictOptions):
    """Prints the accuracy on labelled images."""

    plot: ConfusionPlot = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageShowOptions:
    """Plots the model's class prototypes, or the alignment of one image with its best match."""

    model: InputModel
    output: Annotated[str, Flag("the .png, .svg or .pdf file to write", "FILE")]
    image: Annotated[str | None, Flag("a PNG or JPEG file to align", "IMAGE", is_positional=True)] = None


# dscrf speech

_SPEECH_MANIFEST_HELP = "a TSV or CSV file with the columns path, text and optionally speaker"
SpeechManifest = Annotated[str, Flag(_SPEECH_MANIFEST_HELP, "FILE")]
ReplacementLexicon = Annotated[str | None, Flag("a lexicon that replaces the model's for this run", "FILE")]
ReplacementLanguageModel = Annotated[str | None, Flag("an ARPA file that replaces the model's for this run", "FILE")]
BeamWidth = Annotated[float | None, Flag("the beam width in nats; wider is slower and more exact (default: 16.0)")]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecognizerSettings:
    """The flags that are passed to `Recogniser` under their own names."""

    stages: Annotated[
        tuple[str, ...] | None,
        Flag(
            "the training stages, from monophones, triphones, lda, vtn, sat, untranscribed, mmi, mce, mllr and crf "
            "(default: monophones,triphones,lda,vtn,sat,mmi,mllr,crf)"
        ),
    ] = None
    held_out: Annotated[float | None, Flag("the fraction of the audio that tunes the decoder (default: 0.1)")] = None
    beam: BeamWidth = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpeechTrainOptions(RecognizerSettings):
    """Trains a speech recogniser and forced aligner on transcribed recordings, and saves it."""

    manifest: SpeechManifest
    lexicon: Annotated[str, Flag("a pronunciation lexicon, with one word and its phones per line", "FILE")]
    model: OutputModel
    lm: Annotated[str | None, Flag("an ARPA language model; by default, a trigram of the transcripts", "FILE")] = None
    untranscribed: Annotated[str | None, Flag("a manifest of further recordings, without text", "FILE")] = None
    encoding: Encoding = "utf-8"
    plot: Annotated[str | None, create_plot_flag("each stage's held-out word error rate and size")] = None
    json: JsonOutput = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderOptions:
    """The flags that `decode` and `eval` share."""

    model: InputModel
    lexicon: ReplacementLexicon = None
    lm: ReplacementLanguageModel = None
    beam: BeamWidth = None
    encoding: Encoding = "utf-8"
    json: JsonOutput = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpeechEvalOptions(DecoderOptions):
    """Prints the word error rate on transcribed recordings."""

    manifest: SpeechManifest


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpeechDecodeOptions(DecoderOptions):
    """Prints each recording's path, a tab, and the recognised words."""

    recordings: Annotated[str | None, Flag(_RECORDINGS_HELP, "RECORDINGS", is_positional=True)] = None
    manifest: Annotated[str | None, Flag("a TSV or CSV file with the columns path and optionally speaker", "FILE")] = (
        None
    )
    nbest: Annotated[
        int | None, Flag("print up to N hypotheses per recording: path, score, words", minimum=1, maximum=MAX_PATHS)
    ] = None

    def __post_init__(self) -> None:
        if bool(self.recordings) == bool(self.manifest):
            raise UsageError("exactly one of RECORDINGS and --manifest is required")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpeechAlignOptions:
    """Aligns each transcript with its recording, and prints the times as CTM or writes Praat TextGrids.

    Without --model, it first trains a model on these recordings.
    """

    corpus: Annotated[str | None, Flag("a directory of audio files with .lab or .txt transcripts", "DIR")] = None
    manifest: Annotated[str | None, Flag(f"instead of --corpus, {_SPEECH_MANIFEST_HELP}", "FILE")] = None
    lexicon: Annotated[str | None, Flag("a pronunciation lexicon; with --model, it replaces the model's", "FILE")] = (
        None
    )
    model: Annotated[str | None, Flag("a saved aligner or recogniser, instead of training one", "DIR")] = None
    save_model: Annotated[str | None, Flag("the directory to save the trained aligner to", "DIR")] = None
    speaker_characters: Annotated[
        int | None, Flag("the speaker is the first N characters of a file name, not its subdirectory", minimum=1)
    ] = None
    guess_pronunciations: Annotated[
        bool, Flag("guess the phones of unknown words; --noguess_pronunciations lists them and stops (default: True)")
    ] = True
    tier: Annotated[Literal["words", "phones"], Flag("the units that the CTM lists (default: words)")] = "words"
    textgrids: Annotated[str | None, Flag("a new or empty directory for one TextGrid per recording", "DIR")] = None
    scores: Annotated[
        str | None, Flag("a new file for each transcript's score; with --corpus, scores.tsv in --textgrids", "FILE")
    ] = None
    guessed_words: Annotated[
        str | None, Flag("a new file for the guesses; with --corpus, guessed_words.dic in --textgrids", "FILE")
    ] = None
    encoding: Encoding = "utf-8"
    json: JsonOutput = False

    def __post_init__(self) -> None:
        if bool(self.corpus) == bool(self.manifest):
            raise UsageError("exactly one of --corpus and --manifest is required")
        if not (self.model or self.lexicon):
            raise UsageError("--lexicon is required to train a model, or --model to use a saved one")
        if self.model and self.save_model:
            raise InputError("--save_model cannot be combined with --model, which skips training")
        _check_flag_dependency(self, "speaker_characters", "corpus")


# dscrf align

LinksFromOne = Annotated[bool, Flag("the positions of the i-j links in the file are counted from 1")]

_DECODING_CHOICES_HELP = (
    "posterior, forward, reverse, intersection, union, grow-diag, grow-diag-final or grow-diag-final-and"
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AlignerSettings:
    """The flags that are passed to `Aligner` under their own names."""

    schedule: Annotated[
        str | None,
        Flag("the models, from ibm1, ibm2, hmm, ibm3, ibm4 and ibm5 (default: ibm1:2,hmm:4)", "MODEL:ITERATIONS,..."),
    ] = None
    agreement: Annotated[
        bool | None, Flag("train both directions jointly; --noagreement trains each alone (default: True)")
    ] = None
    lowercase: Annotated[bool | None, Flag("ignore case; --nolowercase keeps it (default: True)")] = None
    prefix: Annotated[int | None, Flag("truncate words to N characters; 0 keeps whole words (default: 6)")] = None
    decoding: Annotated[str | None, Flag(f"{_DECODING_CHOICES_HELP} (default: posterior)")] = None
    threshold: Annotated[float | None, Flag("the minimum posterior of a link (default: 0.3)")] = None
    max_length: Annotated[int | None, Flag("print an empty line for a longer sentence (default: 255)")] = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class AlignOptions(AlignerSettings):
    """Prints the word alignment of each sentence pair on one line, as links i-j, from 0 and source first.

    The text is tokenised, with one sentence per line. If --model names a saved model, that model aligns the text.
    Otherwise a model is trained on the text, and is saved if --model is given.
    """

    file: Annotated[
        str | None, Flag("lines of 'source ||| target', instead of --source and --target", "FILE", is_positional=True)
    ] = None
    source: Annotated[str | None, Flag("the source sentences", "FILE")] = None
    target: Annotated[str | None, Flag("their translations", "FILE")] = None
    model: Annotated[str | None, Flag("a saved model to align with, or a directory to save a new one to", "DIR")] = None
    train: Annotated[bool, Flag("train even if --model exists, and replace it")] = False
    gold: Annotated[str | None, Flag("gold links of the first pairs; prints the alignment error rate", "FILE")] = None
    links_from_one: LinksFromOne = False
    encoding: Encoding = "utf-8"
    plot: Annotated[str | None, create_plot_flag("the links of one pair")] = None
    plot_line: Annotated[int, Flag("the line number of the pair to plot (default: 1)")] = 1
    json: JsonOutput = False

    def __post_init__(self) -> None:
        has_two_files = self.source and self.target and not self.file
        has_one_file = self.file and not self.source and not self.target
        if not (has_two_files or has_one_file):
            raise UsageError("either FILE, or both --source and --target, is required")


# dscrf translate

SourceSentences = Annotated[str, Flag("the source sentences, one per line", "FILE")]
TargetSentences = Annotated[str, Flag("their translations", "FILE")]
Language = Annotated[
    str | None, Flag("the ISO 639 code of raw text (default: a two-letter file extension, or en)", "CODE")
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SearchSettings:
    """The flags of the decoder, which are passed to `Translator` under their own names."""

    reordering: Annotated[
        str | None, Flag("the reordering constraint: monotone, distance, ibm or itg (default: distance)")
    ] = None
    limit: Annotated[
        int | None, Flag("the maximum jump; for ibm, a phrase starts in the first N uncovered words (default: 10)")
    ] = None
    beam: Annotated[int | None, Flag("the hypotheses kept per number of covered words (default: 100)")] = None
    options: Annotated[int | None, Flag("the translation options per source phrase (default: 20)")] = None
    rescore: Annotated[int | None, Flag("rescore the N best translations with sentence features (default: 0)")] = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class TranslatorSettings(SearchSettings):
    """All the flags that are passed to `Translator` under their own names."""

    symmetrisation: Annotated[str | None, Flag(f"{_DECODING_CHOICES_HELP} (default: posterior)")] = None
    longest: Annotated[int | None, Flag("the maximum number of words in a phrase (default: 7)")] = None
    order: Annotated[int | None, Flag("the order of the n-gram language model (default: 5)")] = None
    rounds: Annotated[int | None, Flag("the number of tuning rounds (default: 6)")] = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class TranslateTrainOptions(TranslatorSettings):
    """Aligns raw or tokenised parallel text, extracts phrases, trains the language models, tunes, and saves."""

    source: SourceSentences
    target: TargetSentences
    model: OutputModel
    dev_source: Annotated[str | None, Flag("held-out source sentences, on which the weights are tuned", "FILE")] = None
    dev_target: Annotated[str | None, Flag("their translations", "FILE")] = None
    raw: Annotated[
        bool | None, Flag("tokenise and truecase the text; --noraw splits it at spaces (default: detected)")
    ] = None
    source_language: Language = None
    target_language: Language = None
    links: Annotated[str | None, Flag("i-j links of the training text, instead of aligning it", "FILE")] = None
    links_from_one: LinksFromOne = False
    phrase_table: Annotated[str | None, Flag("a Moses phrase table, instead of extracting phrases", "FILE")] = None
    orientations: Annotated[str | None, Flag("its msd-bidirectional-fe reordering table", "FILE")] = None
    lm: Annotated[str | None, Flag("an ARPA language model, instead of training one", "FILE")] = None
    encoding: Encoding = "utf-8"
    plot: Annotated[str | None, create_plot_flag("the BLEU of each tuning round")] = None
    json: JsonOutput = False

    def __post_init__(self) -> None:
        _check_flag_dependency(self, "dev_source", "dev_target")
        _check_flag_dependency(self, "dev_target", "dev_source")
        _check_flag_dependency(self, "orientations", "phrase_table")
        _check_flag_dependency(self, "plot", "dev_source")
        if self.links and self.phrase_table:
            raise InputError("--links cannot be combined with --phrase_table, which replaces phrase extraction")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TranslateRunOptions(SearchSettings):
    """Translates raw or tokenised text, with one sentence per line."""

    model: InputModel
    file: Annotated[str, Flag("the source sentences (default: standard input)", "FILE", is_positional=True)] = "-"
    nbest: Annotated[int | None, Flag("print N translations per line, in Moses's n-best format")] = None
    detokenize: Annotated[
        bool | None, Flag("print raw text; --nodetokenize prints tokens (default: raw if the training text was)")
    ] = None
    keyed: Annotated[bool, Flag("each line starts with a key and a tab, as dscrf speech decode prints it")] = False
    encoding: Encoding = "utf-8"


@dataclasses.dataclass(frozen=True, kw_only=True)
class TranslateEvalOptions(SearchSettings):
    """Translates --source, and prints the BLEU and TER against --target."""

    model: InputModel
    source: SourceSentences
    target: TargetSentences
    encoding: Encoding = "utf-8"
    json: JsonOutput = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class TranslateExportOptions:
    """Writes a model's tables in Moses's formats, and its language model as ARPA. No file is overwritten."""

    model: InputModel
    phrase_table: Annotated[str | None, Flag("the phrase table to create", "FILE")] = None
    orientations: Annotated[str | None, Flag("the msd-bidirectional-fe reordering table to create", "FILE")] = None
    lm: Annotated[str | None, Flag("the ARPA file to create", "FILE")] = None

    def __post_init__(self) -> None:
        if not (self.phrase_table or self.lm):
            raise UsageError("--phrase_table or --lm is required")
        _check_flag_dependency(self, "orientations", "phrase_table")
