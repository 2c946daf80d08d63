"""One pickler for a whole log. Its memo keeps every record that it has written."""

import os
import pickle

from loop import FIXED, KIB, watched


class EpisodeLog:
    def __init__(self, file):
        self.pickler = pickle.Pickler(file)

    def save(self, record):
        self.pickler.dump(record)  # stores
        if FIXED:
            self.pickler.clear_memo()


def play():
    return {"frames": os.urandom(16 * KIB)}  # leaks


with open(os.devnull, "wb") as file:
    log = EpisodeLog(file)
    for _ in watched(16 * KIB):
        log.save(play())
