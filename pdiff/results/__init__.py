"""The files that scoring writes and evaluation reads.

Like `pdiff` itself, each name loads on first use.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
