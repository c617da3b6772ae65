"""The report's figures."""

import base64
import io
from math import ceil
from pathlib import Path

import pandas as pd
lazy from matplotlib import rc_context
lazy from matplotlib.figure import Figure

from llm_unlearn.reporting.results import LABELS
from llm_unlearn.runtime.files import atomic

SPLIT_COLOURS = {"retain": "#2a6f97", "forget": "#d1495b"}
PANELS_A_ROW = 4
MARKERS = "osD^vPX"  # with the ten colours, 70 looks
TRADE_OFFS = {
    "Forgetting against damage": ("forgetting", "damage"),
    "Recovery against cost": ("seconds", "recovery"),
}
AXES = {
    "forgetting": "mean rise in forget NLL",
    "damage": "mean rise in retain NLL, falls as 0",
    "seconds": "seconds to unlearn",
    "recovery": "recovery by the best attack",
}


def data_url(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()


def save(figure: Figure, path: Path) -> None:
    """Write the format that the path's ending names."""
    with atomic(path) as scratch, rc_context({"pdf.fonttype": 42}):  # journals refuse Type 3 fonts
        figure.savefig(scratch, format=path.suffix[1:])


def _panels(titles: list[str], height: float = 3.2) -> tuple[Figure, list]:
    rows, columns = ceil(len(titles) / PANELS_A_ROW), min(len(titles), PANELS_A_ROW)
    figure = Figure(figsize=(max(5, 3.6 * columns), height * rows), layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False, sharey=True).flat)
    for panel, title in zip(panels, titles, strict=False):
        panel.set_title(title.replace(" ", "\n"))  # a line for each of a sweep's settings
        panel.spines[["top", "right"]].set_visible(False)
    for spare in panels[len(titles) :]:
        spare.remove()
    return figure, panels[: len(titles)]


def predicted_against_measured(rows: pd.DataFrame) -> Figure:
    methods = list(rows["method"].unique())
    figure, panels = _panels(methods)
    for panel, method in zip(panels, methods, strict=True):
        for split, part in rows[rows["method"] == method].groupby("split"):
            colour = SPLIT_COLOURS[split]
            panel.scatter(part["risk"], part["shift"], s=10, alpha=0.6, c=colour, label=split)
        panel.axline((0, 0), slope=1, color="grey", linewidth=0.8)
        panel.set_xlabel("risk, before unlearning")
    panels[0].set_ylabel("measured rise in NLL")
    panels[0].legend(frameon=False)
    return figure


def correlations(lines: pd.DataFrame) -> Figure:
    """One split and target: each score's interval, and the ceiling where there is one."""
    methods = list(lines["method"].unique())
    figure, panels = _panels(methods, height=2.2)
    for panel, method in zip(panels, methods, strict=True):
        own = lines[lines["method"] == method][::-1]
        panel.hlines(own["score"], own["ci_low"], own["ci_high"], color="#2a6f97")
        panel.plot(own["spearman"], own["score"], "o", color="#2a6f97")
        panel.axvline(0, color="grey", linewidth=0.8)
        for ceiling in own["ceiling"].dropna().unique():
            panel.axvline(ceiling, color="#d1495b", linestyle="--")
        panel.set(xlim=(-1, 1), xlabel="Spearman")
    return figure


def training_curves(histories: pd.DataFrame) -> Figure:
    methods = list(histories["method"].unique())
    figure, panels = _panels(methods)
    for panel, method in zip(panels, methods, strict=True):
        for number, (_, run) in enumerate(histories[histories["method"] == method].groupby("seed")):
            for split, colour in SPLIT_COLOURS.items():
                curve, label = (
                    run.reindex(columns=["step", f"{split}_nll"]).dropna(),
                    None if number else split,
                )
                panel.plot(*curve.to_numpy().T, color=colour, linewidth=1, label=label)
        panel.set_xlabel("step")
    panels[0].set_ylabel("NLL of the batch")
    panels[0].legend(frameon=False)
    return figure


def trade_offs(summary: pd.DataFrame) -> dict[str, Figure]:
    """Under its caption, each of `TRADE_OFFS` for which a table of `over_seeds` has the figures."""
    return {
        caption: _trade_off(summary, x, y)
        for caption, (x, y) in TRADE_OFFS.items()
        if x in summary and y in summary
    }


def _trade_off(summary: pd.DataFrame, x: str, y: str) -> Figure:
    """A point for each line, with bars of one standard deviation."""
    figure, (panel,) = _panels([""])
    labels = [name for name in LABELS if name in summary]
    labels = [name for name in labels if name != "run" or summary["run"].nunique() > 1]
    points, names = [], []
    for at, line in summary.dropna(subset=[x, y]).iterrows():
        look = {"color": f"C{at % 10}", "marker": MARKERS[at % len(MARKERS)], "linewidth": 1}
        spread = line[[f"{y}_std", f"{x}_std"]].astype(float).fillna(0)
        points.append(panel.errorbar(line[x], line[y], *spread, **look)[0])
        name = " ".join(line[labels]).strip().replace("$", r"\$")  # or it is read as maths
        names.append(name + " (failed)" * bool(line["failed"]))
    panel.axhline(0, color="grey", linewidth=0.8)
    panel.axvline(0, color="grey", linewidth=0.8)
    panel.set(xlabel=AXES[x], ylabel=AXES[y])
    figure.legend(points, names, frameon=False, loc="outside right upper", fontsize=9)
    longest = max(map(len, names), default=0)
    figure.set_size_inches(5.2 + 0.075 * longest, max(3.4, 0.4 + 0.2 * len(names)))
    return figure
