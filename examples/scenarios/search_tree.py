"""A networkx search tree that is never pruned."""

import networkx as nx
from loop import FIXED, KIB, watched

tree = nx.DiGraph()
for step in watched(16 * KIB):
    for child in range(20):
        tree.add_edge((step, -1), (step, child), visits=0, value=child / 7)  # leaks
    if FIXED:
        tree.clear()
