"""RLlib checkpoints that 0.1 and 0.2 wrote name this class at this place."""

from leakwatch.runtime.attachment import Attachment

__all__ = ["Attachment"]
