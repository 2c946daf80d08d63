"""A run as TensorBoard's own reader sees it."""

import sys
import types

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

# If this module exists TensorBoard does without TensorFlow, which takes ten seconds to import.
sys.modules["tensorboard.compat.notf"] = types.ModuleType("notf")


def board(folder):
    return EventAccumulator(str(folder), {"scalars": 0, "tensors": 0}).Reload()
