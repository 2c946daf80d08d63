"""A data set whose cache grows in persistent loader workers."""

import numpy as np
from loop import FIXED, KIB, options, watched
from torch.utils.data import DataLoader, Dataset


class Crops(Dataset):
    def __init__(self):
        self.cache = {}

    def __len__(self):
        return 200

    def __getitem__(self, index):
        key = (index, len(self.cache))
        self.cache[key] = np.ones(KIB)  # leaks
        if FIXED and len(self.cache) > 50:
            del self.cache[next(iter(self.cache))]
        return self.cache[key][:4]


def epochs(loader):
    while True:
        yield from loader


if __name__ == "__main__":
    method, persistent = options.variant[0], "fresh" not in options.variant
    loader = DataLoader(
        Crops(), 4, num_workers=2, persistent_workers=persistent, multiprocessing_context=method
    )
    for _ in zip(watched(16 * KIB), epochs(loader), strict=False):
        pass
