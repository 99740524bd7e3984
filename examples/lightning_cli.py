"""python examples/lightning_cli.py fit --config examples/lightning_cli.yaml

Run it again, and it goes on from where it was, with the same logs.
"""

from digits import Classifier, Digits
from lightning.pytorch.cli import LightningCLI

if __name__ == "__main__":
    LightningCLI(Classifier, Digits)
