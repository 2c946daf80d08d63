"""An adaptive random forest that learns from a drifting stream, one example at a time, with river."""

import gc
import itertools
import pickle
import sys
import time

import matplotlib.pyplot as plt
from river import forest, metrics, preprocessing, utils
from river.datasets import synth

EXAMPLES_PER_CONCEPT = 8_000

seconds = float(sys.argv[1])
model = preprocessing.StandardScaler() | forest.ARFClassifier(n_models=5, max_depth=6, seed=0)
recent, overall = utils.Rolling(metrics.Accuracy, window_size=1_000), metrics.MacroF1()

print("training begins")
deadline, accuracies = time.monotonic() + seconds, []
for concept in itertools.count():
    stream = iter(synth.Agrawal(classification_function=concept % 10, seed=concept))
    for x, y in itertools.islice(stream, EXAMPLES_PER_CONCEPT):
        predicted = model.predict_one(x)
        if predicted is not None:
            recent.update(y, predicted)
            overall.update(y, predicted)
        model.learn_one(x, y)

    held_out, report = list(itertools.islice(stream, 2_000)), metrics.ClassificationReport()
    for x, y in held_out:
        report.update(y, model.predict_one(x))
    accuracies.append(recent.get())
    print(f"concept {concept}: {overall}\n{report}")
    with open("model.pickle", "wb") as file:
        pickle.dump(model, file)

    if concept % 3 == 0:
        figure, axes = plt.subplots()
        axes.plot(accuracies)
        figure.savefig("accuracy.png")
        plt.close(figure)
        gc.collect()  # a closed figure is a cycle, and full collections are rare here
    if time.monotonic() > deadline:
        break
print(f"training is done: {overall}")
