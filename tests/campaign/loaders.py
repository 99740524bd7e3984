"""Train loaders that keep a state or a position. Each gives a rank batches of two of its own samples."""

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset


class Batches:
    def __init__(self, module, count):
        self.module, self.count = module, count

    def __len__(self):
        return self.count

    def of_epoch(self):
        return np.random.default_rng(self.module.current_epoch).permutation(2 * len(self)).reshape(-1, 2).tolist()


class RestoresItself(Batches):
    def __iter__(self):
        yield from self.of_epoch()[self.module.done :]


class VariesByEpoch(Batches):
    def __len__(self):
        return self.count - self.module.current_epoch % 2

    def __iter__(self):
        yield from self.of_epoch()


class OwnIterator(Batches):
    def __iter__(self):
        self.left = torch.randperm(2 * self.count).view(-1, 2).tolist()
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop()


class Plays(Batches, IterableDataset):
    """Each batch steps the environment, which the module saves."""

    def __iter__(self):
        while True:
            self.module.time += 1
            yield torch.full((2, 2), self.module.time).sin()


class Noise:
    def __init__(self):
        self.generator = np.random.default_rng(0)


class Augmented:
    def __init__(self, samples):
        self.samples, self.helpers = samples, [Noise()]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index] + self.helpers[0].generator.random()


def _by(kind):
    return lambda module, samples: DataLoader(samples, batch_sampler=kind(module, len(samples) // 2))


KEEP_A_STATE = {
    "restores itself": _by(RestoresItself),
    "varies by epoch": _by(VariesByEpoch),
    "own iterator": _by(OwnIterator),
    "environment": lambda module, samples: DataLoader(Plays(module, len(samples) // 2), batch_size=None),
    "helper's generator": lambda _, samples: DataLoader(Augmented(samples), 2, shuffle=True, drop_last=True),
}
