"""A recorder that keeps Pillow images."""

from loop import FIXED, KIB, watched
from PIL import Image


class Recorder:
    def __init__(self):
        self.frames = []

    def capture(self, screen):
        self.frames.append(screen.resize((128, 128)))  # leaks
        if FIXED:
            del self.frames[:-5]


recorder, screen = Recorder(), Image.new("RGB", (64, 64), "red")
for _ in watched(64 * KIB):
    recorder.capture(screen)
