"""Which frames and regions are anomalous, from a benchmark's own files or a CSV."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
