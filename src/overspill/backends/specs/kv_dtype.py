"""The data types of cached keys and values."""

from typing import Literal

type KvDtype = Literal["f16", "int8"]
