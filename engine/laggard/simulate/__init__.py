"""Models of stragglers and their mitigations.

The public names are in `__init__.pyi`. They load on first use, as they need Numba.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
