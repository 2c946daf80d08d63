"""Trains a timm classifier on a folder of pictures."""

import argparse
import itertools
from pathlib import Path

import timm
import torch
from timm.data import create_dataset, create_transform
from timm.optim import create_optimizer_v2
from timm.utils import AverageMeter, ModelEmaV3, accuracy
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--model", default="resnet18")
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--compile", action="store_true")


def loader(args, split):
    is_training = split == "train"
    transform = create_transform(64, is_training=is_training)
    return DataLoader(
        create_dataset("", str(args.folder / split), search_split=False, transform=transform),
        batch_size=16,
        shuffle=is_training,
        num_workers=args.workers,
        persistent_workers=is_training and args.workers > 0,
    )


@torch.no_grad()
def evaluate(model, batches):
    top1 = AverageMeter()
    for images, labels in batches:
        top1.update(accuracy(model(images), labels)[0].item(), len(labels))
    return top1.avg


def main(args):
    training, validation = loader(args, "train"), loader(args, "val")
    model = timm.create_model(args.model, num_classes=3)
    average = ModelEmaV3(model, decay=0.99)
    optimizer = create_optimizer_v2(model, "adamw", lr=1e-3, weight_decay=0.05)
    forward = torch.compile(model) if args.compile else model
    for epoch in itertools.count():
        for index, (images, labels) in enumerate(training):
            loss = torch.nn.functional.cross_entropy(forward(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            average.update(model)
            if index % 8 == 0:
                print(f"epoch {epoch} batch {index} loss {loss.item():.3f}")
        if epoch % 3 == 2:
            print(f"epoch {epoch} accuracy {evaluate(average.module, validation):.1f}")
            torch.save(
                {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt"
            )


if __name__ == "__main__":
    main(parser.parse_args())
