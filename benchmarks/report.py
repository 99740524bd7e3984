from dataclasses import dataclass

HEADER = "| Figure | Ratio | Target | Measured |\n| --- | --- | --- | --- |"


@dataclass
class Figure:
    what: str
    ratio: float
    detail: str
    most: float | None = None
    least: float | None = None

    @property
    def holds(self):
        return (self.most is None or self.ratio <= self.most) and (self.least is None or self.ratio >= self.least)

    def __str__(self):
        """A row under `HEADER`."""
        target = f"<= {self.most:g}" if self.most is not None else f">= {self.least:g}" if self.least else ""
        verdict = ("ok" if self.holds else "MISSED") if target else ""
        return f"| {self.what:66} | {self.ratio:7.2f} | {target:8} {verdict:6} | {self.detail} |"


def ms(seconds):
    return f"{seconds * 1000:.{2 if seconds < 0.03 else 0}f} ms"


def draw(figures, path):
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    panels = {
        "Lost to a warm save / plain copy: ": "Time that training loses to a save\n(times a plain copy of 454 MB)",
        "Log step / no reduction: ": "Step time, 32 keys, two ranks\n(times no reduction)",
    }
    picture, axes = pyplot.subplots(1, 2, figsize=(10, 2.6), layout="constrained")
    for axis, (prefix, title) in zip(axes, panels.items(), strict=True):
        bars = {each.what.removeprefix(prefix): each.ratio for each in figures if each.what.startswith(prefix)}
        colours = ["#1f6feb" if name in ("ours", "LogReducer") else "#a0a7b0" for name in bars]
        axis.bar_label(axis.barh(list(bars), list(bars.values()), color=colours), fmt="%.2f", padding=3)
        axis.set_title(title, fontsize=10)
        axis.invert_yaxis()
        axis.margins(x=0.15)
        axis.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.savefig(path, dpi=110)
