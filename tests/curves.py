"""What a logger has left in its folder."""

import csv
from collections import defaultdict
from pathlib import Path


def curves(folder):
    """By name, the steps and values of a CSVLogger or a TensorBoardLogger, with any repeats."""
    if (table := Path(folder, "metrics.csv")).exists():
        found = defaultdict(list)
        for row in csv.DictReader(table.read_text().splitlines()):
            for name in (each for each in row if row[each] and each != "step"):
                found[name].append((int(row["step"]), float(row[name])))
        return dict(found)
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder), {"scalars": 0}).Reload()
    return {name: [(each.step, each.value) for each in events.Scalars(name)] for name in events.Tags()["scalars"]}
