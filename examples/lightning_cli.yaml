seed_everything: 0
trainer:
  max_epochs: 2
  devices: 1
  log_every_n_steps: 10
  default_root_dir: runs/lightning_cli
  callbacks:
    - class_path: lightning_ckpt_hooks.IntervalCheckpoint
      init_args:
        auto_resume: true  # Newer releases of LightningCLI take `--ckpt_path` for a file, and never for "last".
        every_n_train_steps: 25
        train_time_interval: 30m
        keep_last: 2
    - class_path: lightning_ckpt_hooks.BestCheckpoint
      init_args:
        monitor: val/acc
        mode: max
