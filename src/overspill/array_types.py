"""NumPy array type aliases that several packages share."""

import numpy as np
from numpy.typing import NDArray

type BoolArray = NDArray[np.bool_]
type ByteArray = NDArray[np.uint8]
type Int64Array = NDArray[np.int64]
type Float64Array = NDArray[np.float64]
