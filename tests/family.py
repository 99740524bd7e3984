"""All 15 callbacks at once."""

import lightning_ckpt_hooks as hooks


def family(folder, submodule, every=50):
    """They save at epoch ends only. The model must log "key0", and `folder` must hold its weights in start.pt."""
    return [
        hooks.IntervalCheckpoint(folder, train_time_interval="1h", save_final=False),
        hooks.BestCheckpoint(folder, monitor="key0", mode="min", save_top_k=0),
        hooks.SubmoduleSaver(folder, submodule=submodule, save_final=False),
        hooks.CheckpointMirror(f"{folder}/mirror"),
        hooks.SamplerEpochSetter(),
        hooks.LogReducer(),
        hooks.ExactValidation(),
        hooks.ExactResume(),
        hooks.PeriodicEvaluation(lambda module: 0, name="probe"),
        hooks.EarlyStopper(monitor="key0", mode="min"),
        hooks.BestStatsTracker(monitor="key0", mode="min"),
        hooks.LogPrinter(every_n_train_steps=every),
        hooks.TensorBoardStats(log_dir=f"{folder}/board", every_n_train_steps=every),
        hooks.CheckpointLoader(f"{folder}/start.pt"),
        hooks.FunctionHook(lambda *_: None, position="after_iter"),
    ]
