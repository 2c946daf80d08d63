"""Makes the packages in HIDDEN_PACKAGES look as if they were not installed."""

import os
import sys
from importlib.machinery import PathFinder

HIDDEN = os.environ["HIDDEN_PACKAGES"].split()


class HidingFinder(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in HIDDEN else PathFinder.find_spec(name, path, target)

    @staticmethod
    def find_distributions(*context):
        is_hidden = context and context[0].name in HIDDEN
        return iter(()) if is_hidden else PathFinder.find_distributions(*context)


sys.meta_path[sys.meta_path.index(PathFinder)] = HidingFinder
