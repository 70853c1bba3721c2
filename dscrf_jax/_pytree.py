"""A base class for pytrees, like `flax.struct.PyTreeNode`. Importing that one imports all of Flax."""

import dataclasses
from typing import Any, Self, dataclass_transform

import jax

STATIC = {"static": True}  # The `metadata` of a field that is part of the tree's structure, instead of a child.


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class PyTreeNode:
    """Makes each subclass a frozen dataclass, and registers it with JAX."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))

    def replace(self, **changes: Any) -> Self:
        """Copies the object.

        Args:
            **changes: New values of fields.

        Returns:
            The copy.
        """
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]
