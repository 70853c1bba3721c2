"""`dscrf convert`: imports a model of CRFsuite, CRF++ or Wapiti."""

from dscrf_jax.cli._models import save_model
from dscrf_jax.cli._options import ConvertOptions
from dscrf_jax.estimators import from_crfpp, from_crfsuite, from_wapiti
from dscrf_jax.serialization import storage


def convert_model(options: ConvertOptions) -> None:
    """Runs `dscrf convert`."""
    storage.check_target(options.model)
    if options.crfsuite:
        save_model(from_crfsuite(options.crfsuite, options.encoding), options.model)
    elif options.crfpp:
        save_model(from_crfpp(options.crfpp, options.encoding), options.model)
    elif options.wapiti:
        save_model(from_wapiti(options.wapiti, options.encoding), options.model)
