"""Evolves a network's weights with pymoo's NSGA-II, trading its error against their size."""

import pickle
import sys
import time

import matplotlib.pyplot as plt
import numpy as np
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.core.problem import Problem
from pymoo.core.termination import NoTermination
from pymoo.indicators.hv import HV
from pymoo.operators.crossover.sbx import SBX
from pymoo.operators.mutation.pm import PM

FEATURES, HIDDEN = 12, 16


def errors(population, x, y):
    first = population[:, :-HIDDEN].reshape(-1, FEATURES, HIDDEN)
    predicted = np.einsum("pnh,ph->pn", np.tanh(x @ first), population[:, -HIDDEN:])
    return ((predicted - y) ** 2).mean(axis=1)


class Regression(Problem):
    def __init__(self, x, y):
        super().__init__(n_var=(FEATURES + 1) * HIDDEN, n_obj=2, xl=-1.0, xu=1.0)
        self.inputs, self.targets = x, y

    def _evaluate(self, population, out, *args, **kwargs):
        error = errors(population, self.inputs, self.targets)
        out["F"] = np.column_stack([error, np.abs(population).mean(axis=1)])


seconds = float(sys.argv[1])
random = np.random.default_rng(0)
x = random.normal(size=(2_500, FEATURES))
y = np.sin(x[:, 0]) + x[:, 1] * x[:, 2] / 2 + random.normal(scale=0.1, size=len(x))
problem = Regression(x[:500], y[:500])
algorithm = NSGA2(pop_size=200, crossover=SBX(eta=15, prob=0.9), mutation=PM(eta=20))
algorithm.setup(problem, termination=NoTermination(), seed=0)
hypervolume = HV(ref_point=np.array([5.0, 1.0]))

print("training begins")
deadline, volumes = time.monotonic() + seconds, []
while time.monotonic() < deadline:
    offspring = algorithm.ask()
    algorithm.evaluator.eval(problem, offspring)
    algorithm.tell(infills=offspring)

    if algorithm.n_gen % 10 == 0:
        volumes.append(hypervolume(algorithm.opt.get("F")))
    if algorithm.n_gen % 100 == 0:
        weights, front = algorithm.opt.get("X", "F")
        held_out = errors(weights, x[500:], y[500:]).min()
        print(f"generation {algorithm.n_gen}: volume {volumes[-1]:.4f}, held out {held_out:.4f}")
        with open("population.pickle", "wb") as file:
            pickle.dump(algorithm.pop.get("X", "F"), file)
        figure, (left, right) = plt.subplots(1, 2)
        left.plot(volumes)
        right.scatter(front[:, 0], front[:, 1], s=6)
        figure.savefig("front.png")
        plt.close(figure)
print(f"training is done: {algorithm.n_gen} generations")
