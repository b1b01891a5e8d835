"""The pydantic models and the built-in contracts. Imports neither numpy nor h5py."""

import lazy_loader

# __init__.pyi lists the exports. They are imported on first access, because defining the models of the other
# commands would add about 5% to the run time of a check.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
