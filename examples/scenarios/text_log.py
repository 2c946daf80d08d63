"""A log kept as text, in a string or in a stream."""

import io

from loop import FIXED, KIB, options, watched


class Logger:
    def __init__(self):
        self.string, self.stream = "", io.StringIO()

    def write(self, text):
        if FIXED:
            self.__init__()
        if "string" in options.variant:
            self.string += text  # leaks: string
        else:
            self.stream.write(text.upper())  # leaks: stream


logger = Logger()
for _ in watched(16 * KIB):
    logger.write("x" * 16 * KIB)
