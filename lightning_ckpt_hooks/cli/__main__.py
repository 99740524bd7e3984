import sys

from lightning_ckpt_hooks.cli import main

if __name__ == "__main__":
    sys.exit(main())
