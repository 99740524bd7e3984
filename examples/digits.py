"""Train a small image classifier on two DDP ranks. Run it again, and it goes on from where it was.

The data is the copy of the UCI handwritten digits (E. Alpaydin and C. Kaynak) that scikit-learn ships.
"""

import argparse
from pathlib import Path

import lightning as L
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

from lightning_ckpt_hooks import BestCheckpoint, IntervalCheckpoint


def make_encoder():
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 64),
        nn.ReLU(),
    )


class Classifier(L.LightningModule):
    def __init__(self, learning_rate: float = 3e-3):
        super().__init__()
        self.save_hyperparameters()
        self.vision_module = nn.ModuleDict({"encoder": make_encoder()})
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(64, 10))
        self.accuracy = MulticlassAccuracy(10, average="micro")

    def forward(self, images):
        return self.head(self.vision_module["encoder"](images))

    def training_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("train/loss", loss, on_epoch=True, sync_dist=True, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx, stage="val"):
        logits = self(batch[0])
        self.accuracy.update(logits, batch[1])
        self.log(f"{stage}/acc", self.accuracy, prog_bar=True)
        self.log(f"{stage}/loss", nn.functional.cross_entropy(logits, batch[1]))

    def test_step(self, batch, batch_idx):
        self.validation_step(batch, batch_idx, "test")

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.learning_rate)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.93)]


class Digits(L.LightningDataModule):
    def __init__(self, batch_size: int = 32):
        super().__init__()
        self.batch_size = batch_size
        digits = load_digits()
        images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
        labels = torch.tensor(digits.target)
        train, rest = train_test_split(range(len(labels)), test_size=574, random_state=0, stratify=digits.target)
        self.train, self.val, self.test = (TensorDataset(images[i], labels[i]) for i in (train, rest[::2], rest[1::2]))

    def train_dataloader(self):
        return DataLoader(self.train, self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, 144)

    def test_dataloader(self):
        return DataLoader(self.test, 144)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default="runs/digits", help="where to write")
    parser.add_argument("--epochs", type=int, default=12)
    options = parser.parse_args()
    folder = options.dir.absolute() / "checkpoints"

    L.seed_everything(0)
    model, data, gpus = Classifier(), Digits(), torch.cuda.device_count()
    trainer = L.Trainer(
        strategy="ddp",
        accelerator="gpu" if gpus else "cpu",
        devices=gpus or 2,
        max_epochs=options.epochs,
        default_root_dir=options.dir,
        log_every_n_steps=2,
        deterministic=True,  # On a GPU, a resume is bit for bit only with deterministic kernels.
        callbacks=[
            IntervalCheckpoint(folder, every_n_train_steps=33, keep_last=2),
            BestCheckpoint(folder, monitor="val/acc", mode="max"),
        ],
    )
    trainer.fit(model, datamodule=data, ckpt_path="last")
    resumed_from = trainer.ckpt_path
    (result,) = trainer.test(model, datamodule=data, ckpt_path="best", verbose=False)
    if not trainer.is_global_zero:
        return

    print(f"\nResumed from {resumed_from}" if resumed_from else "\nStarted afresh")
    print(f"Test accuracy of the best checkpoint: {result['test/acc']:.1%}")
    print(f"The logs are in {options.dir.absolute() / 'lightning_logs'}, and these files are in {folder}:")
    for path in sorted(folder.glob("[!.]*")):
        print(f"  {path.name}")


if __name__ == "__main__":
    main()
