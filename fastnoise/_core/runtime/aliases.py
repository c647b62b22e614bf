"""Names for the types that the package's annotations share."""

from typing import Any, TypeAlias

import numpy as np

Floats: TypeAlias = np.ndarray[Any, np.dtype[np.float64]]
Indices: TypeAlias = np.ndarray[Any, np.dtype[np.int64]]
Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
# Whatever NumPy can make an array of, and where the docs say so, a SciPy sparse matrix.
ArrayLike: TypeAlias = Any
# Whatever `numpy.random.default_rng` takes. Naming its types would import `numpy.random`, which is slow.
Seed: TypeAlias = Any
