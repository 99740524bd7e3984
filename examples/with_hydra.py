"""python examples/with_hydra.py trainer.max_epochs=5

Each launch gets a new dated folder. When SLURM or torchrun restarts the job, it goes on in its earlier one.
"""

import hydra
import lightning as L
from digits import Classifier, Digits


@hydra.main(config_path=".", config_name="with_hydra", version_base=None)
def main(config):
    L.seed_everything(config.seed)
    trainer = hydra.utils.instantiate(config.trainer, _convert_="all")
    trainer.fit(Classifier(), datamodule=Digits(), ckpt_path="last")


if __name__ == "__main__":
    main()
