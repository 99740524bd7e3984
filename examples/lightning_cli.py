"""python examples/lightning_cli.py --config examples/lightning_cli.yaml"""

from digits import Classifier, Digits
from lightning.pytorch.cli import LightningCLI


def main(args=None):
    # Not the `fit` subcommand: newer LightningCLI releases take its `--ckpt_path` for a file, never "last".
    cli = LightningCLI(Classifier, Digits, args=args, run=False, save_config_kwargs={"overwrite": True})
    cli.trainer.fit(cli.model, datamodule=cli.datamodule, ckpt_path="last")


if __name__ == "__main__":
    main()
