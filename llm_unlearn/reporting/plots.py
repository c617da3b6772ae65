"""The report's figures, as data URLs."""

import base64
import io

import pandas as pd
from matplotlib.figure import Figure

SPLIT_COLOURS = {"retain": "#2a6f97", "forget": "#d1495b"}


def _panels(titles: list[str], height: float = 3.2) -> tuple[Figure, list]:
    figure = Figure(figsize=(max(5, 3.6 * len(titles)), height), layout="constrained")
    panels = list(figure.subplots(1, len(titles), squeeze=False, sharey=True)[0])
    for panel, title in zip(panels, titles, strict=True):
        panel.set_title(title)
        panel.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _url(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()


def predicted_against_measured(rows: pd.DataFrame) -> str:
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
    return _url(figure)


def correlations(lines: pd.DataFrame) -> str:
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
    return _url(figure)


def training_curves(histories: pd.DataFrame) -> str:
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
    return _url(figure)


def forgetting_against_damage(shifts: pd.DataFrame) -> str:
    figure, (panel,) = _panels([""])
    for method, rows in shifts.groupby("method", sort=False):
        forget, retain = (rows[rows["split"] == split] for split in ("forget", "retain"))
        damage = retain["shift"].clip(lower=0).groupby(retain["seed"]).mean()
        panel.scatter(forget.groupby("seed")["shift"].mean(), damage, label=method, clip_on=False)
    panel.set(xlabel="mean rise in forget NLL", ylabel="mean rise in retain NLL, falls as 0")
    panel.set_ylim(bottom=0)
    panel.legend(frameon=False)
    return _url(figure)
