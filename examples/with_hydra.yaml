trainer:
  _target_: lightning.Trainer
  max_epochs: 2
  devices: 1
  log_every_n_steps: 10
  default_root_dir: runs/hydra
  callbacks:
    - _target_: lightning_ckpt_hooks.IntervalCheckpoint
      train_time_interval: "00:30:00"
      keep_last: 2
      signals: [SIGTERM, SIGUSR2]
    - _target_: lightning_ckpt_hooks.BestCheckpoint
      monitor: val/acc
      mode: max
hydra:
  run:
    dir: runs/hydra
