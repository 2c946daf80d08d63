"""Found through PYTHONPATH under `leakwatch run`. Hands on to any module that it hides."""

import importlib
import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if entry != _here]
_ours = sys.modules.pop("sitecustomize")
try:
    importlib.import_module("sitecustomize")
except ImportError as error:
    if error.name != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _ours)
    try:
        from leakwatch.startup import begin

        begin()
    except ImportError:  # a Python without leakwatch, or what it needs, is watched from outside
        pass
