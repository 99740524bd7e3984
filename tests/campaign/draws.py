"""What a seed stands for: a project, and the kills that it gets. All of it is plain data."""

import random
from dataclasses import dataclass, replace

from tests.campaign.loaders import KEEP_A_STATE
from tests.kit import LIGHTNING

DATA = "shuffled", "in order", "workers", "weighted", "stream", "sized stream", "stateful", "two loaders"
KILLS = "hook", "sigterm", "commit", "commit"
FIRST_SHARDED = 1000
"""From this seed on, the model is sharded with FSDP2."""


@dataclass(frozen=True)
class Kill:
    kind: str
    share: float
    """How far into what is left of the run."""
    rank: int


@dataclass(frozen=True)
class Draw:
    seed: int
    ranks: int
    data: str
    samples: int
    manual: bool
    swaps: bool
    sync_dist: bool
    bar: str
    logger: str
    options: dict
    ours: dict
    stock: dict
    kills: tuple
    sharded: bool = False
    remembers: bool = False
    """Whether the module has a memory bank and a `MetricTracker`."""
    outages: tuple = ()
    """With a mirror, for each launch of the killed run: the hook at which it goes down, and for how many calls."""


class _Dice(random.Random):
    def one(self, *choices):
        return self.choice(choices)

    def some(self, chance, **candidates):
        return {name: value for name, value in candidates.items() if self.random() < chance}


def draw(seed):
    """A third of the draws get a mirror, which is down now and then, and at some launches."""
    made, dice = _unmirrored(seed), _Dice(f"mirror {seed}")
    if dice.random() > 0.35:
        return made
    outages = tuple((dice.one(0, dice.randint(1, 40)), dice.randint(1, 40)) for _ in range(len(made.kills) + 1))
    return replace(made, ours={**made.ours, "CheckpointMirror": {"url": "far"}}, outages=outages)


def _unmirrored(seed):
    """The plain draw, of which some get a loader or a module with a state, or only the two savers."""
    made, dice = plain_draw(seed), _Dice(f"more {seed}")
    made = replace(made, remembers=dice.random() < 0.3)
    if dice.random() < 0.4:
        made = replace(made, data=dice.choice(list(KEEP_A_STATE)), samples=made.samples + 2 * made.ranks)
    if not made.ours["ExactResume"]:
        del made.ours["ExactResume"]  # The savers bring it along.
    if dice.random() < 0.35:
        every, best = dice.randint(1, 4), {"monitor": "val", "mode": "min"}
        return replace(
            made, ours={"IntervalCheckpoint": {"every_n_train_steps": every}, "BestCheckpoint": best}, stock={}
        )
    is_unfit = made.sharded or made.swaps or made.options.get("precision") == "64-true"  # Without us too.
    if dice.random() < 0.15 and not is_unfit and not any("Averaging" in name for name in made.stock):
        made.stock["ModelPruning"] = {"pruning_fn": "l1_unstructured", "amount": 0.2, "parameter_names": ["weight"]}
    return made


def plain_draw(seed):
    dice = _Dice(seed)
    ranks, data, manual = dice.one(1, 1, 1, 1, 2, 2, 2, 3), dice.choice(DATA), dice.random() < 0.15
    ranks = max(ranks, 2) if seed >= FIRST_SHARDED else ranks
    options = _trainer_options(dice, data, manual)
    made = Draw(
        seed=seed,
        ranks=ranks,
        data=data,
        samples=dice.randint(7, 11) * ranks + dice.randrange(ranks),
        manual=manual,
        swaps=dice.random() < 0.15,
        sync_dist=dice.random() < 0.5,
        bar=dice.one("tqdm", "rich", "none"),
        logger=dice.one("tensorboard", "csv", "none"),
        options=options,
        ours=_our_callbacks(dice),
        stock=_stock_callbacks(dice, options, manual, data),
        kills=tuple(Kill(dice.choice(KILLS), dice.random(), dice.randrange(ranks)) for _ in range(dice.randint(1, 4))),
    )
    for name in "IntervalCheckpoint", "BestCheckpoint", "SubmoduleSaver":
        made.ours.get(name, {}).update(dice.some(0.6, save_frozen=False))
    return _sharded(made) if seed >= FIRST_SHARDED else made


def _sharded(made):
    """Without what cannot work on shards, with us or without."""
    unfit = "PeriodicEvaluation OnExceptionCheckpoint StochasticWeightAveraging WeightAveraging EMAWeightAveraging"
    for name in unfit.split():
        made.ours.pop(name, None)
        made.stock.pop(name, None)
    if made.options.get("precision") == "64-true":
        del made.options["precision"]
    # After a kill, a name that is missing is made from one that is there, frozen weights and all.
    if "BestCheckpoint" in made.ours:
        made.ours["BestCheckpoint"]["save_frozen"] = made.ours["IntervalCheckpoint"].get("save_frozen", True)
    return replace(made, sharded=True, swaps=False)


def _trainer_options(dice, data, manual):
    options = dice.some(
        0.25,
        check_val_every_n_epoch=2,
        val_check_interval=dice.one(2, 3) if data == "stream" else dice.one(0.5, 2, 3),
        limit_train_batches=dice.one(3, 4),
        max_steps=dice.randint(5, 11),
        num_sanity_val_steps=0,
        precision=dice.one("bf16-mixed", "64-true"),
        reload_dataloaders_every_n_epochs=dice.one(1, 2),
    )
    if not manual:
        options |= dice.some(0.3, accumulate_grad_batches=dice.one(2, 3), gradient_clip_val=0.5)
    return {"max_epochs": dice.randint(2, 4), "log_every_n_steps": dice.one(1, 1, 3), **options}


def _our_callbacks(dice):
    def monitor():
        return {"monitor": dice.one("val", "val", "val_object", "loss_epoch"), "mode": dice.one("min", "max")}

    interval = dice.one(
        {"every_n_train_steps": dice.randint(1, 4)}, {}, {"every_n_train_steps": 3, "every_n_epochs": 2}
    )
    interval |= dice.some(0.4, keep_last=dice.one(1, 2), keep_every_n_steps=4)
    interval |= dice.some(0.15, background=False, save_final=False)
    best = monitor() | dice.some(0.3, save_top_k=dice.one(2, -1), filename="best", save_optimizer=False, ties="last")
    export = {"submodule": "head", **dice.one({}, monitor()), **dice.some(0.4, keep_last=1, format="safetensors")}
    return {
        "IntervalCheckpoint": interval,
        "ExactResume": dice.some(0.2, replay=True),
        **dice.some(0.8, BestCheckpoint=best),
        **dice.some(0.5, SubmoduleSaver=export, SamplerEpochSetter={}, LogReducer={}, ExactValidation={}),
        **dice.some(
            0.2,
            EarlyStopper={**monitor(), "patience": dice.one(1, 2)},
            BestStatsTracker=monitor(),
            PeriodicEvaluation={"name": "probe"},
            LogPrinter={"every_n_train_steps": 2},
        ),
    }


def _stock_callbacks(dice, options, manual, data):
    when = dice.one({}, {"every_n_train_steps": dice.one(2, 3)}, {"save_on_train_epoch_end": False})
    stock = dice.some(0.3, ModelCheckpoint={"save_last": True, **when})
    stock |= dice.some(
        0.12,
        EarlyStopping={"monitor": "val_object", "mode": dice.one("min", "max"), "patience": 1, "strict": False},
        LearningRateMonitor={},
        Timer={"duration": "00:01:00:00"},
        OnExceptionCheckpoint={},
        SpikeDetection={"rtol": 1e9},
    )
    averaging = [("StochasticWeightAveraging", {"swa_lrs": 0.01, "swa_epoch_start": 2, "annealing_epochs": 2})]
    if LIGHTNING >= (2, 6):
        averaging += [("WeightAveraging", {}), ("EMAWeightAveraging", {"decay": 0.5})]
    if manual:
        return stock
    if dice.random() < 0.25:
        stock.update([dice.choice(averaging)])
    if data == "stream" and "limit_train_batches" not in options:
        stock.pop("StochasticWeightAveraging", None)  # It refuses an epoch of unknown length.
    if "accumulate_grad_batches" not in options and "StochasticWeightAveraging" not in stock:
        stock |= dice.some(0.1, GradientAccumulationScheduler={"scheduling": {1: 2}})
    return stock
