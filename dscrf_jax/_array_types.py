"""jaxtyping's array annotations, for the modules that a prediction without JAX imports.

Importing jaxtyping takes nearly as long as importing NumPy. Unless the process has imported it already, as the run-time
shape checks do, `Float[np.ndarray, "frames dim"]` is therefore the plain `Annotated[np.ndarray, "frames dim"]`.
"""

import sys
from typing import TYPE_CHECKING, Annotated

if TYPE_CHECKING or "jaxtyping" in sys.modules:
    from jaxtyping import Bool, Float, Int, Shaped, UInt32, UInt64
else:
    Bool = Float = Int = Shaped = UInt32 = UInt64 = Annotated

__all__ = ["Bool", "Float", "Int", "Shaped", "UInt32", "UInt64"]
