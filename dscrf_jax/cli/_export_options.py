"""The options of `dscrf export`. Like `_options.py`, this module must not import JAX or NumPy."""

import dataclasses
from typing import Annotated, Literal

from dscrf_jax.cli._options import InputModel
from dscrf_jax.cli._parser import Flag


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """Writes a saved tagger as one file in another format. It refuses a model that the format cannot hold exactly."""

    model: InputModel
    format: Annotated[
        Literal["portable", "crfsuite"],
        Flag("portable: any tagger, for tagging without JAX; crfsuite: a linear tagger as CRFsuite's model file"),
    ]
    output: Annotated[str, Flag("the file to write; an existing one is replaced", "FILE")]
    boundary_attributes: Annotated[
        bool, Flag("for crfsuite, allow a model that needs __BOS__ on the first token and __EOS__ on the last")
    ] = False
