"""Multi-agent reinforcement learning with temporal-logic goals, end to end in JAX.

Names load on first use, so importing the package imports nothing heavy. They are listed in `__init__.pyi`.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
