"""Maps a frame of the code that TensorFlow's AutoGraph generates back to the user's line."""

import sys

from leakwatch.libraries.tensorflow import LIBRARY
from leakwatch.report import Frame


def source_frame(frame: Frame) -> Frame:
    """Returns any other frame unchanged."""
    if not any(name in frame.file for name in LIBRARY.generated_files):
        return frame
    api = sys.modules.get("tensorflow.python.autograph.impl.api")
    try:
        factories = list(api._TRANSPILER._cache._cache.values())  # type: ignore[union-attr]
    except (AttributeError, RuntimeError):
        return frame
    for by_options in factories:
        for factory in list(by_options.values()):
            if origin := factory.source_map.get((frame.file, frame.line)):
                function = origin.function_name or frame.function
                return Frame(origin.loc.filename, origin.loc.lineno, function)
    return frame
