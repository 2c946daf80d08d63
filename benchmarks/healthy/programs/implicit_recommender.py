"""A search over implicit's matrix factorisations, each evaluated by ranking held-out plays."""

import itertools
import sys
import time

import matplotlib.pyplot as plt
import numpy as np
from implicit.als import AlternatingLeastSquares
from implicit.bpr import BayesianPersonalizedRanking
from implicit.evaluation import ranking_metrics_at_k, train_test_split
from implicit.nearest_neighbours import bm25_weight
from scipy import sparse

USERS, ITEMS, PLAYS, GENRES = 20_000, 5_000, 600_000, 25

seconds = float(sys.argv[1])
random = np.random.default_rng(0)
users = random.integers(USERS, size=PLAYS)
genres = np.where(random.random(PLAYS) < 0.7, users % GENRES, random.integers(GENRES, size=PLAYS))
items = (random.power(0.4, PLAYS) * (ITEMS // GENRES)).astype(int) * GENRES + genres
counts = random.geometric(0.3, PLAYS).astype(np.float32)
plays = sparse.csr_matrix((counts, (users, items)), shape=(USERS, ITEMS))
train, test = train_test_split(plays, 0.8, random_state=0)

print("training begins")
deadline, scores = time.monotonic() + seconds, []
for trial in itertools.count():
    settings = {
        "factors": int(random.choice([32, 64, 96])),
        "regularization": 10 ** random.uniform(-3, -1),
        "num_threads": 1,
        "random_state": trial,
    }
    if trial % 3 == 2:
        model, weighted = BayesianPersonalizedRanking(iterations=15, **settings), train
    else:
        model = AlternatingLeastSquares(iterations=6, calculate_training_loss=True, **settings)
        weighted = bm25_weight(train, K1=100, B=0.8).tocsr()
    model.fit(weighted)
    score = ranking_metrics_at_k(model, train, test, K=10, num_threads=1)["ndcg"]
    print(f"trial {trial}: {type(model).__name__}, NDCG {score:.4f}")

    if score > max(scores, default=0):
        model.save("best.npz")
        recommended, _ = model.recommend(np.arange(2_000), train[:2_000], N=20)
        np.save("recommended.npy", recommended)
    scores.append(score)

    if trial % 4 == 0:
        figure, axes = plt.subplots()
        axes.plot(scores, "o")
        figure.savefig("search.png")
        plt.close(figure)
    if time.monotonic() > deadline:
        break
print(f"training is done: the best NDCG is {max(scores):.4f}")
