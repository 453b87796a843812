"""How Numba compiles our loops: without the GIL, once per installation, and with NumPy's division."""

from collections.abc import Callable, Iterable
from typing import Any

import numba

# Like the built-in `map`. Kernels are serial, and callers bring threads by passing another.
Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]

_OPTIONS: dict[str, Any] = {"nogil": True, "cache": True, "error_model": "numpy", "no_cfunc_wrapper": True}

kernel = numba.njit(**_OPTIONS)
# Sums may be reordered to fill vector registers. Not for values that may be NaN or infinite.
fast_kernel = numba.njit(**_OPTIONS, fastmath=True)
# Becomes part of the kernels that call it, which can then be vectorised.
inlined = numba.njit(**_OPTIONS, forceinline=True)
# Counting references to arrays would cost more than a small function's arithmetic. These cannot allocate.
_UNCOUNTED: dict[str, Any] = _OPTIONS | {"_nrt": False}
uncounted_kernel = numba.njit(**_UNCOUNTED)
uncounted_inlined = numba.njit(**_UNCOUNTED, forceinline=True)
