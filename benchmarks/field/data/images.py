"""Pictures of coloured boxes, laid out both for detection and in one folder per class."""

from pathlib import Path

import numpy as np
from PIL import Image

SIZE = 128
COLOURS = {"red": (220, 40, 40), "green": (40, 220, 40), "blue": (40, 40, 220)}
random = np.random.default_rng(0)

for split, count in (("train", 256), ("val", 32)):
    for index in range(count):
        label, (name, colour) = index % 3, list(COLOURS.items())[index % 3]
        (x, y), (width, height) = random.integers(0, 64, 2), random.integers(24, 64, 2)
        pixels = random.integers(0, 120, (SIZE, SIZE, 3), dtype=np.uint8)
        pixels[y : y + height, x : x + width] = colour
        for folder in (Path("images", split), Path("classes", split, name)):
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / f"{index}.jpg")
        box = np.array([x + width / 2, y + height / 2, width, height]) / SIZE
        Path("labels", split).mkdir(parents=True, exist_ok=True)
        Path("labels", split, f"{index}.txt").write_text(" ".join(map(str, [label, *box])))

Path("detect.yaml").write_text(f"train: images/train\nval: images/val\nnames: {list(COLOURS)}\n")
