"""Linear-chain and deep-structured conditional random fields in JAX.

Names are imported on first use, so importing the package does not import JAX.
"""

import importlib
import os
import time
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # For type checkers, editors and the API reference.
    from dscrf_jax.errors import (
        ConstraintWarning,
        ConvergenceWarning,
        DataWarning,
        DscrfError,
        DscrfWarning,
        InputError,
        ModelError,
        TrainingError,
    )
    from dscrf_jax.estimators import (
        CRF,
        DeepCRF,
        DeepCRFClassifier,
        GaussianClassifier,
        HiddenCRF,
        LogLinearClassifier,
        Tagger,
        from_crfpp,
        from_crfsuite,
        from_hmm,
        from_wapiti,
        to_hmm,
    )
    from dscrf_jax.features import FrontEnd, Gazetteer, Template
    from dscrf_jax.io import read_columns, read_corpus, read_frames, read_template, read_time_series
    from dscrf_jax.model import LayerSpec
    from dscrf_jax.prediction import PortableTagger, Segment, Span
    from dscrf_jax.speech import ForcedAligner, Recogniser
    from dscrf_jax.translation import Aligner, Translator
    from dscrf_jax.vision import ImageClassifier

__all__ = [
    "CRF",
    "Aligner",
    "ConstraintWarning",
    "ConvergenceWarning",
    "DataWarning",
    "DeepCRF",
    "DeepCRFClassifier",
    "DscrfError",
    "DscrfWarning",
    "ForcedAligner",
    "FrontEnd",
    "GaussianClassifier",
    "Gazetteer",
    "HiddenCRF",
    "ImageClassifier",
    "InputError",
    "LayerSpec",
    "LogLinearClassifier",
    "ModelError",
    "PortableTagger",
    "Recogniser",
    "Segment",
    "Span",
    "Tagger",
    "Template",
    "TrainingError",
    "Translator",
    "from_crfpp",
    "from_crfsuite",
    "from_hmm",
    "from_wapiti",
    "load",
    "read_columns",
    "read_corpus",
    "read_frames",
    "read_template",
    "read_time_series",
    "to_hmm",
]

IMPORT_TIME = time.time()  # A source file that is newer may differ from the imported module.

_PACKAGE_OF_NAME = {
    "CRF": "estimators",
    "DeepCRF": "estimators",
    "DeepCRFClassifier": "estimators",
    "HiddenCRF": "estimators",
    "GaussianClassifier": "estimators",
    "LogLinearClassifier": "estimators",
    "from_hmm": "estimators",
    "to_hmm": "estimators",
    "from_crfpp": "estimators",
    "from_crfsuite": "estimators",
    "from_wapiti": "estimators",
    "PortableTagger": "prediction",
    "Segment": "prediction",
    "Span": "prediction",
    "Tagger": "estimators",
    "ImageClassifier": "vision",
    "ForcedAligner": "speech",
    "Recogniser": "speech",
    "Aligner": "translation",
    "Translator": "translation",
    "Gazetteer": "features",
    "LayerSpec": "model",
    "FrontEnd": "features",
    "Template": "features",
    "read_columns": "io",
    "read_corpus": "io",
    "read_frames": "io",
    "read_template": "io",
    "read_time_series": "io",
    "DscrfError": "errors",
    "InputError": "errors",
    "ModelError": "errors",
    "TrainingError": "errors",
    "DscrfWarning": "errors",
    "ConvergenceWarning": "errors",
    "ConstraintWarning": "errors",
    "DataWarning": "errors",
}
_SUBMODULES = (
    *("batching", "chain", "criteria", "features", "generative", "io", "metrics", "model", "ngram", "nn", "optim"),
    *("plots", "scorers", "speech", "training", "translation", "vision"),
)


def load(path: str | os.PathLike[str]) -> Any:
    """Loads a model of any kind that this or an earlier release saved. Loading runs no code from the model.

    Args:
        path: The directory that `save` wrote, or the file that `export` wrote in the format `"portable"`.

    Returns:
        For a directory, the fitted estimator of the class that was saved. For a file, a `PortableTagger`, which does
        not import JAX. A later change of the directory or the file does not affect the loaded model.

    Raises:
        ModelError: The model is missing, damaged, or from a newer release.
    """
    if os.path.isfile(path):  # noqa: PTH113 - Importing the package does not import pathlib.
        from dscrf_jax.prediction import load_portable_file

        return load_portable_file(path)
    from dscrf_jax.estimators import load as load_estimator

    return load_estimator(path)


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES or name == "torch":  # `__dir__` omits it, so that introspection does not import PyTorch.
        return importlib.import_module(f"{__name__}.{name}")
    if name in _PACKAGE_OF_NAME:
        return getattr(importlib.import_module(f"{__name__}.{_PACKAGE_OF_NAME[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return ["load", *_PACKAGE_OF_NAME, *_SUBMODULES]
