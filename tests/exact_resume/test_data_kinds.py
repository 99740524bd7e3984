"""Loaders that keep a state, with the savers alone: exact where that can be, and never silently inexact."""

import gc
import itertools
import multiprocessing
import os
import random
import shutil
from collections import deque
from functools import partial
from queue import Queue

import lightning.pytorch as L
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, SequentialSampler, Subset, random_split

from lightning_ckpt_hooks import ExactResume, IntervalCheckpoint, SamplerEpochSetter, list_checkpoints
from tests.kit import Model, at, fit, load, our_warnings, resume_points, trainer
from tests.ranks import HANG_SECONDS, on_ranks


class Reads(Model):
    def __init__(self):
        super().__init__()
        self.read = []

    def training_step(self, batch, batch_idx):
        self.read.append((self.current_epoch, torch.as_tensor(batch).tolist(), torch.rand(()).item(), random.random()))
        return -self.count


class Data(L.LightningDataModule):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def train_dataloader(self):
        return self.make(self)


class CountsBatches(Data):
    """It saves how many batches of the epoch were trained."""

    done = 0

    def state_dict(self):
        progress = self.trainer.fit_loop.epoch_loop.batch_progress
        return {"done": 0 if progress.is_last_batch else progress.current.processed}

    def load_state_dict(self, state):
        self.done = state["done"]


class SavesPart(Data):
    """It saves the attributes of the object that `make` gets."""

    def __init__(self, make, part):
        super().__init__(make)
        self.part = part

    def state_dict(self):
        return {name: value for name, value in vars(self.part).items() if type(value) is int}

    def load_state_dict(self, state):
        vars(self.part).update(state)


def run(data, folder, *others, model=Reads, **options):
    L.seed_everything(int("ckpt_path" in options), verbose=False)
    model, path = model(), options.pop("ckpt_path", None)
    made = trainer(IntervalCheckpoint(folder, every_n_train_steps=1), *others, **{"max_epochs": 3, **options})
    with our_warnings() as messages:
        made.fit(model, datamodule=data(), ckpt_path=path)
    return model.read, messages


def resumes(data, *others, choose=list, **options):
    """The straight run's warnings, and by step whether a resume is exact, and its warnings."""
    straight, warned = run(data, "straight", *others, **options)
    results, points = {}, list_checkpoints("straight")
    for point in choose(points)[:-1]:
        read, messages = run(data, f"from-{point.step}", *others, ckpt_path=point.path, **options)
        results[point.step] = read == straight[point.step :], messages
    assert len(points) > 5
    return warned, results


def faults(data, *others, **options):
    warned, results = resumes(data, *others, **options)
    return warned + [(step, *each) for step, each in results.items() if each != (True, [])]


class Sized:
    def __len__(self):
        return 4


class StartsAt(Sized):
    def __init__(self, start, batched=False):
        self.start, self.batched = start, batched

    def __iter__(self):
        start, self.start = self.start, 0
        return ([index] if self.batched else index for index in range(start, 4))


class Counts(Sized):
    """Its position is the number of samples that it has given."""

    def __init__(self):
        self.given = 0

    def __iter__(self):
        epoch = self.given // 4
        order = (4 * epoch + np.random.default_rng(epoch).permutation(4)).tolist()
        for index in order[self.given % 4 :]:
            self.given += 1
            yield index


class ByStep(Sized):
    def __init__(self, trainer):
        self.trainer = trainer

    def __iter__(self):
        yield from range(self.trainer.global_step % 4, 4)


class Reseeds(Sized):
    """It draws for each sample, and passes over those before its position."""

    def __init__(self, data):
        self.data = data

    def __iter__(self):
        self.generator = np.random.default_rng(self.data.trainer.current_epoch)
        start, self.data.done = self.data.done, 0
        for index in range(4):
            value = self.generator.random()
            if index >= start:
                yield value


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class SizedStream(Sized, Stream):
    pass


def by(sampler, **options):
    return DataLoader(range(16), sampler=sampler, **options)


def with_counter(make):
    return lambda: SavesPart(lambda data: make(data.part), Counts())


RESTORE_THEMSELVES = {
    "sampler": lambda: CountsBatches(lambda data: by(StartsAt(data.done))),
    "batch sampler": lambda: CountsBatches(lambda data: DataLoader(range(4), batch_sampler=StartsAt(data.done, True))),
    "stream": lambda: CountsBatches(lambda data: DataLoader(SizedStream(StartsAt(data.done)))),
    "stream that reseeds": lambda: CountsBatches(lambda data: DataLoader(SizedStream(Reseeds(data)))),
    "counting sampler": with_counter(by),
    "counting sampler that workers read ahead": with_counter(lambda part: by(part, num_workers=1)),
    "counting stream": with_counter(lambda part: DataLoader(SizedStream(part))),
    "sampler by the step": lambda: Data(lambda data: by(ByStep(data.trainer))),
    "stream by the step": lambda: Data(lambda data: DataLoader(SizedStream(ByStep(data.trainer)))),
    "built by the step": lambda: Data(
        lambda data: by(StartsAt(data.trainer.global_step - 4 * data.trainer.current_epoch))
    ),
}


@pytest.mark.parametrize("name", RESTORE_THEMSELVES)
def test_a_loader_that_restores_its_own_position_is_not_skipped_again(name):
    assert faults(RESTORE_THEMSELVES[name], max_epochs=2) == []


def test_nor_with_replay_or_on_two_ranks():
    assert faults(RESTORE_THEMSELVES["sampler"], ExactResume(replay=True), max_epochs=2) == []

    def work(rank):
        os.makedirs("ranks", exist_ok=True)
        os.chdir("ranks")
        return faults(RESTORE_THEMSELVES["stream"], max_epochs=2)

    assert on_ranks(work) == [[], []]


def test_a_sampler_whose_length_is_what_is_left():
    class Left(StartsAt):
        def __len__(self):
            return 4 - self.start

    assert faults(lambda: CountsBatches(lambda data: by(Left(data.done))), max_epochs=2) == []


def test_an_environment_is_not_stepped_again():
    steps = []

    class Environment:
        def __init__(self):
            self.time = 0

        def play(self):
            while True:
                self.time += 1
                steps.append(self.time)
                yield self.time + random.random()

    class Plays(IterableDataset):
        def __init__(self, play):
            self.play = play

        def __iter__(self):
            return self.play()

    def data():
        return SavesPart(lambda data: DataLoader(Plays(data.part.play)), Environment())

    assert faults(data, limit_train_batches=4, max_epochs=2) == []
    assert steps == [time for start in range(8) for time in range(start + 1, 9)]


class Helper:
    __slots__ = ("generator",)

    def __init__(self):
        self.generator = np.random.default_rng()


class Augments(Sized):
    def __init__(self):
        self.helpers, hidden = {"noise": Helper()}, random.Random()
        self.jitter = lambda: hidden.random()

    def __getitem__(self, index):
        return index + self.helpers["noise"].generator.random() + self.jitter()


class OwnIterator(Sized):
    def __iter__(self):
        self.left = torch.randperm(4).tolist()
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return [self.left.pop()]


class ByEpoch:
    """Its number of batches differs by epoch."""

    def __init__(self):
        self.epoch, self.order = 0, list(range(12))

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 12 // (3, 4, 2)[self.epoch % 3]

    def __iter__(self):
        random.Random(self.epoch).shuffle(self.order)
        size = 12 // len(self)
        return iter([self.order[start : start + size] for start in range(0, 12, size)])


class CountsEpochs(ByEpoch):
    def __iter__(self):
        self.epoch += 1
        return super().__iter__()


class ShufflesFiles(IterableDataset):
    def __init__(self):
        self.files = [f"secret-{index}" for index in range(4)]

    def __iter__(self):
        random.shuffle(self.files)
        for name in self.files:
            self.open_file = name
            yield int(name[-1])


class ShufflesShards(ShufflesFiles):
    def __iter__(self):
        random.shuffle(self.files)
        yield from (int(each[-1]) for each in self.files)


class DrawsEach(Sized):
    def __iter__(self):
        return (int(torch.randint(16, ())) for _ in range(4))


class SetsEpoch(L.Callback):
    def on_train_epoch_start(self, trainer, module):
        trainer.train_dataloader.batch_sampler.set_epoch(trainer.current_epoch)


def batched(sampler, **options):
    return lambda: Data(lambda _: DataLoader(range(16), batch_sampler=sampler(), **options))


KEEP_A_STATE = {
    "generators in helpers": (lambda: Data(lambda _: DataLoader(Augments(), shuffle=True)), list),
    "its own iterator": (batched(OwnIterator), list),
    "length by a hook": (batched(ByEpoch), lambda: [SetsEpoch()]),
    "length by SamplerEpochSetter": (batched(ByEpoch), lambda: [SamplerEpochSetter()]),
    "length by its own count": (batched(CountsEpochs), list),
    "its own count, with workers": (batched(CountsEpochs, num_workers=1, persistent_workers=True), list),
    "a position that nobody saves": (lambda: Data(lambda _: by(Counts())), list),
    "shards shuffled in place": (lambda: Data(lambda _: DataLoader(ShufflesShards())), list),
    "draws beside the model": (lambda: Data(lambda _: by(DrawsEach())), list),
}


@pytest.mark.parametrize("name", KEEP_A_STATE)
def test_a_loader_with_a_state_of_its_own_is_exact(name):
    data, others = KEEP_A_STATE[name]
    assert faults(data, *others(), choose=resume_points) == []


def test_no_sample_or_file_name_gets_into_a_checkpoint():
    run(lambda: Data(lambda _: DataLoader(ShufflesFiles())), "ckpts", max_steps=6)
    assert "secret" not in repr(load("ckpts/last.ckpt"))


class Unseeded(Sized):
    def __iter__(self):
        return iter(np.random.default_rng().random(4).tolist())


class Wanders(Sized):
    """What it gives depends on its earlier draws, from a generator that the model draws from too."""

    def __iter__(self):
        return itertools.accumulate(random.random() for _ in range(4))


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (lambda: Data(lambda _: DataLoader(SizedStream(Unseeded()))), "has not begun this epoch as it did"),
        (lambda: Data(lambda _: DataLoader(Stream(Unseeded()))), "has not begun this epoch as it did"),
        (with_counter(lambda part: DataLoader(Stream(part))), "not those that were read ahead"),
        (lambda: Data(lambda _: DataLoader(SizedStream(Wanders()))), "another way through this epoch"),
    ],
)
def test_a_loader_that_cannot_be_exact_is_named_once(data, words):
    run(data, "straight")
    _, messages = run(data, "resumed", ckpt_path="straight/epoch=1-step=7.ckpt")
    assert [words in each for each in messages] == [True]


@pytest.mark.parametrize("loader", [lambda: DataLoader(Stream(itertools.count())), itertools.count])
def test_a_stream_that_the_epochs_share_is_named_at_the_first_save_that_loses_it(loader):
    def data():
        return Data(lambda _: loader())

    assert run(data, "one", limit_train_batches=3, max_epochs=1)[1] == []
    warned, results = resumes(data, limit_train_batches=3)
    assert ["will not be bit for bit" in each and "`state_dict`" in each for each in warned] == [True]
    assert [(exact, len(messages)) for step, (exact, messages) in results.items() if step >= 3] == [(False, 1)] * 6
    assert [exact for step, (exact, _) in results.items() if step < 3] == [True, True]


def test_a_split_that_differs_between_launches_is_named():
    def data():
        split, _ = random_split(range(16), [4, 12])
        return Data(lambda _: DataLoader(split))

    run(data, "straight")
    _, messages = run(data, "resumed", ckpt_path="straight/epoch=0-step=4.ckpt")
    assert ["Give `random_split` a seeded generator" in each for each in messages] == [True]


def test_a_stream_that_samples_a_replay_buffer_is_named_at_the_first_save():
    class Learns(Reads):
        def __init__(self):
            super().__init__()
            self.memory = deque([0], maxlen=9)

        def training_step(self, batch, batch_idx):
            self.memory.append(self.global_step)
            return super().training_step(batch, batch_idx)

        def recall(self):
            return (random.choice(self.memory) for _ in range(4))

    class Recalls(Sized, IterableDataset):
        def __init__(self, module):
            self.module = module

        def __iter__(self):
            return self.module.recall()

    _, messages = run(
        lambda: Data(lambda data: DataLoader(Recalls(data.trainer.model))), "ckpts", model=Learns, max_steps=1
    )
    assert ["'memory'" in each and "on_save_checkpoint" in each for each in messages] == [True]


class Shifted:
    def __init__(self, offset):
        self.offset = offset

    def __len__(self):
        return 99

    def __getitem__(self, index):
        return self.offset + index


@pytest.mark.parametrize("dataset", [Shifted, lambda done: Subset(range(99), range(done, 99))])
def test_a_dataset_that_starts_at_the_saved_position_is_not_skipped_again(dataset):
    assert faults(lambda: CountsBatches(lambda data: DataLoader(dataset(data.done))), max_steps=6) == []
    shutil.rmtree("straight")
    assert faults(lambda: Data(lambda data: DataLoader(dataset(data.trainer.global_step))), max_steps=6) == []


class OpensShards(Sized):
    def __init__(self):
        self.shard, self.is_noisy = -1, True
        self.open = []  # It stands for what no attribute shows.
        self.read = lambda index: self.open[-1] + index % 2

    def __getitem__(self, index):
        if index // 2 != self.shard:
            self.shard = index // 2
            self.open.append(2 * self.shard)
        return self.read(index) + self.is_noisy / 2


class EndsNoise(L.Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            trainer.train_dataloader.dataset.is_noisy = False


def test_a_dataset_gets_back_what_hooks_have_set_and_not_what_it_has_cached():
    assert faults(lambda: Data(lambda _: DataLoader(OpensShards())), EndsNoise()) == []


def test_a_dataset_that_a_hook_shuffles_is_named():
    class Shuffles(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            random.shuffle(trainer.train_dataloader.dataset.indices)

    def data():
        return Data(lambda _: DataLoader(Shuffled()))

    class Shuffled(Sized):
        def __init__(self):
            self.indices = list(range(9))

        def __getitem__(self, index):
            return self.indices[index]

    run(data, "straight", Shuffles())
    _, messages = run(data, "resumed", Shuffles(), ckpt_path="straight/epoch=0-step=4.ckpt")
    assert ["'dataset.indices'" in each for each in messages] == [True]


def test_an_order_that_a_sampler_has_cached_follows_its_new_settings():
    class Leaves(Sized):
        def __init__(self, bad):
            self.bad, self.order = [bad], None

        def __iter__(self):
            self.order = self.order or [each for each in range(5) if each not in self.bad]
            return iter(self.order)

    run(lambda: Data(lambda _: by(Leaves(0))), "straight")
    read, _ = run(lambda: Data(lambda _: by(Leaves(1))), "resumed", ckpt_path="straight/epoch=0-step=4.ckpt")
    assert [batch for _, (batch,), *_ in read] == [0, 2, 3, 4] * 2


def test_loaders_that_lack_what_torchs_have():
    class NoSeed(Sized, DistributedSampler):
        def __init__(self):
            pass

        def __iter__(self):
            return iter(range(4))

    class NoLength:
        def __getitem__(self, index):
            return index

    for sampler in NoSeed(), SequentialSampler(range(4)):
        assert faults(lambda each=sampler: Data(lambda _: DataLoader(NoLength(), sampler=each)), max_epochs=2) == []
        shutil.rmtree("straight")


def test_a_queue_that_the_steps_fill_is_not_waited_for():
    queue = Queue()

    class Fills(Reads):
        def training_step(self, batch, batch_idx):
            queue.put(1)
            return super().training_step(batch, batch_idx)

    class Takes(Sized, IterableDataset):
        def __iter__(self):
            while True:
                yield queue.get(timeout=HANG_SECONDS)

    queue.put(1)
    run(lambda: Data(lambda _: DataLoader(Takes())), "straight", model=Fills)
    read, messages = run(
        lambda: Data(lambda _: DataLoader(Takes())), "resumed", model=Fills, ckpt_path="straight/epoch=0-step=3.ckpt"
    )
    assert (len(read), ["reads a queue" in each for each in messages]) == (9, [True])


def test_the_workers_of_a_reloaded_loader_stop_when_they_do_in_stock_lightning():
    def workers(*savers, **options):
        counts = []
        count = at("on_train_batch_end", lambda _: counts.append(len(multiprocessing.active_children())))
        made = trainer(count, *savers, max_epochs=3, reload_dataloaders_every_n_epochs=1)
        made.fit(Model(), Data(lambda _: DataLoader(range(2), num_workers=1, persistent_workers=True)), **options)
        return counts

    def work(rank):
        gc.disable()
        saver = partial(IntervalCheckpoint, "ckpts", every_n_train_steps=1)
        runs = workers(), workers(saver()), workers(saver(), ckpt_path="ckpts/epoch=0-step=1.ckpt")
        return [each[-1] - each[0] for each in runs]

    assert on_ranks(work, size=1) == [[0, 0, 0]]


def test_a_resumed_pass_is_closed_without_the_garbage_collector():
    """litdata collects garbage under a lock that the end of its earlier iterator takes too."""
    open_passes, seen = [], []

    class Closing(DataLoader):
        done = 0

        def __iter__(self):
            open_passes.append(self)
            start, self.done = self.done % 4, self.done % 4
            try:
                for batch in list(super().__iter__())[start:]:
                    self.done += 1
                    yield batch
            finally:
                open_passes.pop()

        def state_dict(self):
            return {"done": self.done}

        def load_state_dict(self, state):
            self.done = state["done"]

    fit(IntervalCheckpoint("ckpts"), train=Closing(range(4)), max_steps=2)
    gc.collect()
    gc.disable()
    try:
        look = at("on_train_batch_end", lambda trainer: seen.append(len(open_passes)))
        fit(IntervalCheckpoint("ckpts"), look, train=Closing(range(4)), max_epochs=2, ckpt_path="last")
    finally:
        gc.enable()
    assert seen == [1] * 6
