"""Classifies graphs of different sizes with PyTorch Geometric's convolutions and loader."""

import copy
import itertools
import sys
import time

import matplotlib.pyplot as plt
import torch
from torch import nn
from torch_geometric import seed_everything
from torch_geometric.datasets import FakeDataset
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GATConv, GCNConv, global_mean_pool


class Network(nn.Module):
    def __init__(self, features, classes, width=64):
        super().__init__()
        self.first, self.last = GCNConv(features, width), GCNConv(width, width)
        self.attention = GATConv(width, width // 4, heads=4)
        self.head = nn.Sequential(nn.Dropout(0.5), nn.Linear(width, classes))

    def forward(self, graphs):
        x = graphs.x
        for layer in self.first, self.attention, self.last:
            x = layer(x, graphs.edge_index).relu()
        return self.head(global_mean_pool(x, graphs.batch))


@torch.no_grad()
def accuracy(model, loader):
    model.eval()
    right = sum(int((model(graphs).argmax(1) == graphs.y).sum()) for graphs in loader)
    return right / len(loader.dataset)


seconds = float(sys.argv[1])
seed_everything(0)
data = FakeDataset(1_500, avg_num_nodes=40, avg_degree=4, num_channels=16, num_classes=6).shuffle()
train = DataLoader(data[:1_200], batch_size=32, shuffle=True)
test = DataLoader(data[1_200:], batch_size=150)
model = Network(data.num_features, data.num_classes)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, weight_decay=5e-4)
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, min_lr=1e-5)

print("training begins")
deadline, accuracies, best = time.monotonic() + seconds, [], None
for epoch in itertools.count():
    model.train()
    for graphs in train:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(graphs), graphs.y)
        loss.backward()
        optimizer.step()

    accuracies.append(accuracy(model, test))
    scheduler.step(accuracies[-1])
    print(f"epoch {epoch}: loss {loss.item():.3f}, accuracy {accuracies[-1]:.3f}")
    if accuracies[-1] == max(accuracies):
        best = copy.deepcopy(model.state_dict())

    if epoch % 10 == 0:
        torch.save({"best": best, "optimizer": optimizer.state_dict()}, "checkpoint.pt")
        figure, axes = plt.subplots()
        axes.plot(accuracies)
        figure.savefig("accuracy.png")
        plt.close(figure)
    if time.monotonic() > deadline:
        break
print(f"training is done: the best accuracy is {max(accuracies):.3f}")
