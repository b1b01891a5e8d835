"""Check, fix and score .h5ad predictions for the Virtual Embryo Challenge."""

import lazy_loader

from vecheck.defaults import __version__ as __version__

# __init__.pyi lists the exports. They are imported on first access, so `vecheck --help` loads none of them.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
