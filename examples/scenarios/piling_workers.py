"""A worker, with its pipes and a thread that reads them, that is started for each evaluation."""

import multiprocessing
import threading

from loop import FIXED, MIB, options, watched


def evaluate(requests):
    model = b"x" * (4 * MIB)
    requests.recv()
    return model


class Evaluator:
    def __init__(self, context):
        self.requests, theirs = context.Pipe()
        self.worker = context.Process(target=evaluate, args=(theirs,), daemon=True)
        self.worker.start()  # leaks
        self.reader = threading.Thread(target=self.worker.join, daemon=True)
        self.reader.start()

    def close(self):
        self.requests.send(None)
        self.reader.join()


if __name__ == "__main__":
    evaluators = []
    for _ in watched(MIB):
        evaluators.append(Evaluator(multiprocessing.get_context(*options.variant)))
        if FIXED:
            evaluators.pop().close()
