"""`dscrf export`: writes a saved tagger in another format."""

from dscrf_jax.cli._export_options import ExportOptions
from dscrf_jax.cli._models import load_model
from dscrf_jax.cli._output import print_message
from dscrf_jax.estimators import Tagger


def export_model(options: ExportOptions) -> None:
    """Runs `dscrf export`."""
    tagger = load_model(Tagger, options.model)  # type: ignore[type-abstract]
    tagger.export(options.output, options.format, boundary_attributes=options.boundary_attributes)
    print_message(f"wrote {options.output}: {len(tagger.classes_)} labels, in the format {options.format}")
