"""Fine-tune a language model with peft, get killed, go on, and export an adapter that peft loads.

It needs `pip install peft`, and downloads distilgpt2 unless `--model` names a folder.
"""

import argparse
import os
import signal
import subprocess
import sys
from pathlib import Path

import lightning as L
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_ckpt_hooks import BestCheckpoint, IntervalCheckpoint, latest_checkpoint

KILL_AT = 14


def base_model(name):
    return AutoModelForCausalLM.from_pretrained(name, use_kernels=False)  # The weights are all that it downloads.


class Tuned(L.LightningModule):
    """An ordinary module. Nothing in it knows that its files leave the base model out."""

    def __init__(self, name):
        super().__init__()
        config = LoraConfig(r=8, lora_alpha=32, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
        self.model = get_peft_model(base_model(name), config).train()

    def training_step(self, batch, batch_idx):
        return loss_of(self.model, batch)

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", loss_of(self.model, batch), prog_bar=True, batch_size=len(batch["input_ids"]))

    def configure_optimizers(self):
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], 2e-3)


def loss_of(model, batch):
    return model(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)).loss


def loaders(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    lines = [
        f"Job {job} was stopped at step {job * 7 % 90}, and went on from step {job * 7 % 90}." for job in range(48)
    ]

    def collate(texts):
        return dict(tokenizer(texts, padding=True, return_tensors="pt"))

    return DataLoader(lines[8:], 4, shuffle=True, collate_fn=collate), DataLoader(lines[:8], 8, collate_fn=collate)


class Kill(L.Callback):
    def on_train_batch_end(self, trainer, *args):
        if trainer.global_step == KILL_AT and trainer.ckpt_path is None:
            os.kill(os.getpid(), signal.SIGKILL)


def train(name, root):
    L.seed_everything(0)
    module, (train_data, val_data), folder = Tuned(name), loaders(name), root / "checkpoints"
    callbacks = [
        IntervalCheckpoint(folder, every_n_train_steps=4, keep_last=2, save_frozen=False),
        BestCheckpoint(folder, monitor="val/loss", mode="min", save_frozen=False),
        Kill(),
    ]
    trainer = L.Trainer(devices=1, max_epochs=3, default_root_dir=root, log_every_n_steps=5, callbacks=callbacks)
    trainer.fit(module, train_data, val_data, ckpt_path="last")
    (best,) = trainer.validate(module, val_data, ckpt_path="best", verbose=False)  # This loads the best weights.
    module.model.save_pretrained(root / "adapter")

    loaded = PeftModel.from_pretrained(base_model(name), root / "adapter")  # No Lightning.
    with torch.no_grad():
        adapted = loss_of(loaded, next(iter(val_data)))
        with loaded.disable_adapter():
            plain = loss_of(loaded, next(iter(val_data)))
    whole = sum(each.nbytes for each in module.parameters())
    print(
        f"\nA checkpoint has {os.path.getsize(folder / 'last.ckpt') / 1e6:.2f} MB, of a model of {whole / 1e6:.2f} MB"
    )
    print(f"Loss of the base model: {plain:.4f}")
    print(f"Loss of the best checkpoint: {best['val/loss']:.4f}")
    print(f"Loss of {root / 'adapter'}, as peft loads it: {adapted:.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 on the hub, or in a folder")
    parser.add_argument("--dir", type=Path, default="runs/lora", help="where to write")
    parser.add_argument("--job", action="store_true", help="be the job, and not its scheduler")
    options = parser.parse_args()
    if options.job:
        train(options.model, options.dir)
        return
    command = [sys.executable, *sys.argv, "--job"]
    while (status := subprocess.call(command)) == -signal.SIGKILL:
        print(f"\nKilled with SIGKILL. Going on from {latest_checkpoint(options.dir / 'checkpoints')}\n", flush=True)
    sys.exit(status)


if __name__ == "__main__":
    main()
