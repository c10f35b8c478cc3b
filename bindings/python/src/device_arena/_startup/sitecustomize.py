"""Python runs this as it starts, in a program under `python -m device_arena` and in its workers."""

import importlib.machinery
import importlib.util
import os
import sys

_here = os.path.dirname(__file__)
sys.path[:] = [it for it in sys.path if os.path.abspath(it) != _here]

try:
    # This file hides the installation's own, which may be what puts the package on the path.
    _own = importlib.machinery.PathFinder.find_spec(__name__)
    if _own and _own.loader:
        sys.modules[__name__] = importlib.util.module_from_spec(_own)
        _own.loader.exec_module(sys.modules[__name__])
finally:
    # The program may run tools of another Python, which lacks the package.
    if importlib.util.find_spec("device_arena"):
        from device_arena import _launched

        _launched.start()
