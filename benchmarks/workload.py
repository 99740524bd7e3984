"""A transformer that trains under AdamW, and the clock that says what a save costs it."""

import time
from functools import partial
from itertools import pairwise
from statistics import median

import lightning.pytorch as L
import torch
from torch import nn

STAND_IN_SECONDS = 0.3


class Transformer(L.LightningModule):
    """The default has a checkpoint of 454 MB in 576 tensors.

    With `stand_in`, a sleep takes the place of a device's forward and backward pass, and each step gets the
    gradients of the first. The optimizer's step is always real.
    """

    def __init__(self, layers=12, width=512, stand_in=True, optimizer=None, tokens=512):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(width, 8, 4 * width, 0.0, batch_first=True, norm_first=True)
                for _ in range(layers)
            )
        )
        self.width, self.stand_in, self.gradients = width, stand_in, None
        self.tokens = tokens
        self.make_optimizer = optimizer or partial(torch.optim.AdamW, lr=1e-5, fused=True)

    def training_step(self, batch, batch_idx):
        if self.gradients:
            time.sleep(STAND_IN_SECONDS)
            return torch.zeros((), requires_grad=True)
        shape = (1, 96) if self.device.type == "cpu" else (64, self.tokens)
        return self.layers(torch.randn(*shape, self.width, device=self.device)).square().mean()

    def backward(self, loss):
        if self.gradients:
            for weight, gradient in self.gradients:
                weight.grad = gradient
            return
        loss.backward()
        if self.stand_in and self.device.type == "cpu":
            self.gradients = [(each, each.grad) for each in self.parameters() if each.requires_grad]

    def validation_step(self, batch, batch_idx):
        self.log("score", float(self.global_step), batch_size=1)

    def configure_optimizers(self):
        return self.make_optimizer([each for each in self.parameters() if each.requires_grad])


def tensors_of(trainer):
    state = [each for own in trainer.optimizers[0].state.values() for each in own.values() if torch.is_tensor(each)]
    return [*trainer.lightning_module.state_dict().values(), *state]


def now(device):
    if device.type == "cuda":
        torch.cuda.current_stream().synchronize()  # A side stream counts only where training waits for it.
    return time.perf_counter()


class Clock(L.Callback):
    """Put it first. It notes the end of each optimizer step, and a save follows every `every`th."""

    def __init__(self, every):
        self.every, self.ends = every, []

    def on_train_batch_end(self, trainer, module, *args):
        self.ends.append(now(module.device))

    def _periods(self):
        """For each save, the times of the steps up to the next."""
        steps = [after - before for before, after in pairwise(self.ends)]
        return [steps[start : start + self.every] for start in range(self.every - 1, len(steps), self.every)]

    @property
    def undisturbed(self):
        """The last steps before each save. A run without saves would meet another speed of the machine."""
        steps = [after - before for before, after in pairwise(self.ends)]
        ends = range(self.every - 1, len(steps) + 1, self.every)
        return median(each for end in ends for each in steps[end - max(self.every // 4, 1) : end])

    @property
    def lost(self):
        """For each save, what training has lost by the end of the next optimizer step."""
        return [period[0] - self.undisturbed for period in self._periods()]


class PlainCopy(L.Callback):
    """The unit: a copy of the checkpoint's tensors into warm buffers, right after a step."""

    def __init__(self):
        self.times, self.buffers, self.size = [], None, 0

    def on_train_batch_end(self, trainer, module, *args):
        tensors = tensors_of(trainer)
        self.buffers = self.buffers or [torch.zeros(each.shape, pin_memory=each.is_cuda) for each in tensors]
        self.size, start = sum(each.nbytes for each in tensors), now(module.device)
        for buffer, tensor in zip(self.buffers, tensors, strict=True):
            buffer.copy_(tensor, non_blocking=True)
        self.times.append(now(module.device) - start)
