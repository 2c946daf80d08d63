"""Shortens the import of the frameworks in the tests' programs, where it is most of the CPU time.

The packages in HIDDEN_PACKAGES look as if they were not installed. And the garbage collector runs once
at the end of a large import, instead of thousands of times during it, which saves a third of its time.
Nor does it go through the frameworks' objects after the last exit handler, which takes a second.
"""

import atexit
import gc
import os
import sys
from importlib.machinery import PathFinder

HIDDEN = os.environ.get("HIDDEN_PACKAGES", "").split()
LARGE = (
    "jax", "keras", "lightning", "pandas", "ray", "ray.rllib", "ray.train", "stable_baselines3",
    "tensorflow", "torch", "torch._dynamo", "transformers", "transformers.trainer",
)  # fmt: skip


class QuickFinder(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        spec = None if name in HIDDEN else PathFinder.find_spec(name, path, target)
        if spec and name in LARGE:
            spec.loader.exec_module = execute_without_collections
        return spec

    @staticmethod
    def find_distributions(*context):
        is_hidden = context and context[0].name in HIDDEN
        return iter(()) if is_hidden else PathFinder.find_distributions(*context)


def execute_without_collections(module):
    loader, was_enabled = module.__spec__.loader, gc.isenabled()
    del loader.exec_module
    gc.disable()
    try:
        loader.exec_module(module)
    finally:
        if was_enabled:
            gc.enable()
            gc.collect(1)


sys.meta_path[sys.meta_path.index(PathFinder)] = QuickFinder
atexit.register(gc.freeze)
