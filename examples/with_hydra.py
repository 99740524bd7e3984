"""python examples/with_hydra.py trainer.max_epochs=5"""

import hydra
from digits import Classifier, Digits


@hydra.main(config_path=".", config_name="with_hydra", version_base=None)
def main(config):
    trainer = hydra.utils.instantiate(config.trainer, _convert_="all")
    trainer.fit(Classifier(), datamodule=Digits(), ckpt_path="last")


if __name__ == "__main__":
    main()
