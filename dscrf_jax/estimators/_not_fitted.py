"""The error of an unfitted estimator. Import this module only to raise it: it imports scikit-learn."""

import sklearn.exceptions

from dscrf_jax import errors


class NotFittedError(errors.NotFittedError, sklearn.exceptions.NotFittedError):
    """Caught both as this package's `NotFittedError` and as scikit-learn's."""
