"""Estimators in scikit-learn's style: the only objects that hold fitted state."""

from dscrf_jax.estimators._base import Estimator
from dscrf_jax.estimators._classification import Classifier, compute_class_posteriors, encode_class_labels
from dscrf_jax.estimators._classifier import DeepCRFClassifier
from dscrf_jax.estimators._converters import from_crfpp, from_crfsuite, from_hmm, from_wapiti, to_hmm
from dscrf_jax.estimators._crf import CRF
from dscrf_jax.estimators._deep import DeepCRF
from dscrf_jax.estimators._hidden import HiddenCRF
from dscrf_jax.estimators._process import check_not_forked
from dscrf_jax.estimators._saved_params import params_from_arrays, params_to_arrays
from dscrf_jax.estimators._storable import Storable, load, resolve_seed
from dscrf_jax.estimators._storable import restore_estimator as restore_estimator
from dscrf_jax.estimators._tagger import Tagger
from dscrf_jax.estimators._tagger_factory import configure_warm_start, create_tagger, finalize_tagger
from dscrf_jax.estimators._vectors import GaussianClassifier, LogLinearClassifier
from dscrf_jax.prediction import Segment, Span
from dscrf_jax.training import PRESETS, TOKENS_PER_CHUNK

__all__ = [
    "CRF",
    "PRESETS",
    "TOKENS_PER_CHUNK",
    "Classifier",
    "DeepCRF",
    "DeepCRFClassifier",
    "Estimator",
    "GaussianClassifier",
    "HiddenCRF",
    "LogLinearClassifier",
    "Segment",
    "Span",
    "Storable",
    "Tagger",
    "check_not_forked",
    "compute_class_posteriors",
    "configure_warm_start",
    "create_tagger",
    "encode_class_labels",
    "finalize_tagger",
    "from_crfpp",
    "from_crfsuite",
    "from_hmm",
    "from_wapiti",
    "load",
    "params_from_arrays",
    "params_to_arrays",
    "resolve_seed",
    "to_hmm",
]
