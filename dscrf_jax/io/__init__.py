"""Readers of corpora, templates, lexicons, recordings and images, and the named public data sets."""

# `__all__` lists the public API. The names imported as `x as x` are for the other packages of this library.
import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from dscrf_jax.io._atomic_file import replace_atomically as replace_atomically
from dscrf_jax.io._audio import extract_frames as extract_frames
from dscrf_jax.io._audio import extract_frames_in_blocks as extract_frames_in_blocks
from dscrf_jax.io._audio import index_speakers as index_speakers
from dscrf_jax.io._audio import read_audio as read_audio
from dscrf_jax.io._audio import read_recording as read_recording
from dscrf_jax.io._audio import read_sample_rate as read_sample_rate
from dscrf_jax.io._audio_directory import list_recordings as list_recordings
from dscrf_jax.io._audio_directory import read_transcribed_directory as read_transcribed_directory
from dscrf_jax.io._column_contents import find_feature_columns as find_feature_columns
from dscrf_jax.io._column_contents import is_id_column as is_id_column
from dscrf_jax.io._column_contents import is_span_column as is_span_column
from dscrf_jax.io._conll import ConlluReader as ConlluReader
from dscrf_jax.io._corpora import FORMATS as FORMATS
from dscrf_jax.io._corpora import get_labels as get_labels
from dscrf_jax.io._corpora import open_corpus as open_corpus
from dscrf_jax.io._corpora import read_columns, read_corpus, read_time_series
from dscrf_jax.io._csv import escape_formula as escape_formula
from dscrf_jax.io._csv import format_cells as format_cells
from dscrf_jax.io._image_files import read_image as read_image
from dscrf_jax.io._images import ImageSet as ImageSet
from dscrf_jax.io._images import read_images as read_images
from dscrf_jax.io._json import JsonReader as JsonReader
from dscrf_jax.io._label_names import read_label_names as read_label_names
from dscrf_jax.io._layout import arrange_tokens as arrange_tokens
from dscrf_jax.io._layout import find_gold_column as find_gold_column
from dscrf_jax.io._layout import find_label_column as find_label_column
from dscrf_jax.io._layout import find_prediction_column as find_prediction_column
from dscrf_jax.io._layout import find_reference_column as find_reference_column
from dscrf_jax.io._layout import is_gold_column_ambiguous as is_gold_column_ambiguous
from dscrf_jax.io._layout import resolve_column as resolve_column
from dscrf_jax.io._layout import resolve_feature_columns as resolve_feature_columns
from dscrf_jax.io._lexicon import find_stressed_vowels as find_stressed_vowels
from dscrf_jax.io._lexicon import read_lexicon
from dscrf_jax.io._manifest import ManifestEntry as ManifestEntry
from dscrf_jax.io._manifest import read_items as read_items
from dscrf_jax.io._manifest import read_manifest as read_manifest
from dscrf_jax.io._model_files import ImportedModel as ImportedModel
from dscrf_jax.io._model_files import read_crfpp_model as read_crfpp_model
from dscrf_jax.io._model_files import read_crfsuite_model as read_crfsuite_model
from dscrf_jax.io._model_files import write_crfsuite_model as write_crfsuite_model
from dscrf_jax.io._numpy_files import read_frames
from dscrf_jax.io._raw_text import TextReader as TextReader
from dscrf_jax.io._reader import GOLD_COPY_COLUMN as GOLD_COPY_COLUMN
from dscrf_jax.io._reader import PREDICTION_COLUMN as PREDICTION_COLUMN
from dscrf_jax.io._reader import Reader as Reader
from dscrf_jax.io._reader import Sentence as Sentence
from dscrf_jax.io._series_files import SeriesReader as SeriesReader
from dscrf_jax.io._series_values import parse_id_column as parse_id_column
from dscrf_jax.io._table import TableReader as TableReader
from dscrf_jax.io._text import check_encoding as check_encoding
from dscrf_jax.io._text import get_source_name as get_source_name
from dscrf_jax.io._text import read_lines as read_lines
from dscrf_jax.io._text import read_template
from dscrf_jax.io._text import stream_line_blocks as stream_line_blocks
from dscrf_jax.io._text import stream_lines as stream_lines
from dscrf_jax.io._text import write_lines as write_lines
from dscrf_jax.io._time_series import TimeSeries
from dscrf_jax.io._time_series import find_series_label_name as find_series_label_name
from dscrf_jax.io._time_series import split_table as split_table
from dscrf_jax.io._time_series import split_table_for_model as split_table_for_model
from dscrf_jax.io._wapiti import read_wapiti_model as read_wapiti_model

if TYPE_CHECKING:
    from dscrf_jax.io import datasets

__all__ = [
    "TimeSeries",
    "datasets",
    "read_columns",
    "read_corpus",
    "read_frames",
    "read_lexicon",
    "read_template",
    "read_time_series",
]


def __getattr__(name: str) -> ModuleType:
    if name == "datasets":  # It is slow to import, and prediction does not need its dependencies.
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
