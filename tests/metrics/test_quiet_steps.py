"""Steps that neither save nor log read no value, which on a GPU would be a wait for the device."""

import torch
from lightning.pytorch.callbacks import LearningRateMonitor

from lightning_ckpt_hooks.metrics import window
from tests.family import family
from tests.kit import ListLogger, Model, fit
from tests.ranks import on_ranks

READS = {"item", "tolist", "numpy", "cpu", "__float__", "__int__", "__bool__", "__array__", "__format__"}


class OnDevice(torch.Tensor):
    """Tells when it is read. All that is computed from one is one too."""

    on_read = None

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function.__name__ in READS:
            cls.on_read()
        return super().__torch_function__(function, types, args, kwargs)


class Logs(Model):
    def training_step(self, batch, batch_idx):
        self.log("key0", self.count.detach().as_subclass(OnDevice), on_epoch=True)
        return -self.count


def test_only_the_first_the_last_and_logging_steps_read_the_logged_values(monkeypatch):
    monkeypatch.setattr(window, "_LONGEST", 3)
    torch.save(Model().state_dict(), "start.pt")

    def work(rank):
        model, read_at = Logs(), set()
        OnDevice.on_read = lambda: read_at.add(model.global_step)
        callbacks = *family(".", "part", every=8), LearningRateMonitor("step")
        fit(*callbacks, model=model, train=99, max_steps=20, logger=ListLogger(), log_every_n_steps=8)
        return sorted(read_at)

    assert on_ranks(work) == [[1, 8, 16, 20]] * 2
