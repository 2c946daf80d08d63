"""The live view of `leakwatch top`. Importing it loads Textual."""

from leakwatch.outputs.live_view.app import show_live

__all__ = ["show_live"]
