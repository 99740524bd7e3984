seed: 0
trainer:
  _target_: lightning.Trainer
  max_epochs: 2
  devices: 1
  log_every_n_steps: 10
  default_root_dir: ${hydra:runtime.output_dir}
  callbacks:
    - _target_: lightning_ckpt_hooks.IntervalCheckpoint
      every_n_train_steps: 25
      train_time_interval: "00:30:00"
      keep_last: 2
      signals: [SIGTERM, SIGUSR2]
    - _target_: lightning_ckpt_hooks.BestCheckpoint
      monitor: val/acc
      mode: max
hydra:
  run:
    dir: runs/hydra/${now:%Y-%m-%d}/${now:%H-%M-%S}
