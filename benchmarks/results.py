"""A run's forecasts, as the tables of docs/results.md. Each seed's figures are in correlations.csv.

python benchmarks/results.py RUN_FOLDER
"""

import sys
from pathlib import Path

import pandas as pd

from llm_unlearn.data.tables import read_table
from llm_unlearn.metrics.at_risk import AT_RISK
from llm_unlearn.metrics.score_evaluation import headline

INTERVAL = "{0.spearman:.2f} [{0.ci_low:.2f}, {0.ci_high:.2f}]".format


def show(title, lines):
    print(f"\n{title}\n\n{pd.DataFrame(lines).to_markdown(index=False, floatfmt='.2f')}")


def against_shift(lines):
    for (split, method), scores in lines.groupby(["split", "method"], sort=False):
        scores = scores.set_index("score")
        own, others = scores.loc["forecast"], scores.drop("forecast")["spearman"]
        yield {"rows": split, "method": method, "forecast": INTERVAL(own)} | {
            **own[["ceiling", "precision_top10", "slope", "bias", "mean_error"]],
            **others,
        }


def leverage_against_gap(table):
    lines = table.query("score == 'leverage' and target == 'gap' and seed != 'mean'")
    return lines.groupby("split")["spearman"].agg(["min", "max"]).reset_index()


def rows_at_risk(scores, shifts):
    """How many retain rows rise by over `AT_RISK`: as foretold, on average, and in each run."""
    for method, own in shifts.query("split == 'retain'").groupby("method"):
        risk = scores[(scores["split"] == "retain") & (scores["method"] == method)]["forecast"]
        runs = own.pivot(index="id", columns="seed", values="shift")
        yield {
            "method": method,
            "foretold": (risk > AT_RISK).sum(),
            "in the mean of the seeds": (runs.mean(axis=1) > AT_RISK).sum(),
            "in each seed": (runs > AT_RISK).sum().tolist(),
            "in every seed": (runs > AT_RISK).all(axis=1).sum(),
        }


def main(folder):
    names = "correlations", "scores", "shifts"
    table, scores, shifts = (read_table(folder / f"{name}.csv") for name in names)
    show("Against the mean shift", against_shift(headline(table).query("target == 'shift'")))
    show("Retain rows at risk", rows_at_risk(scores, shifts))
    show("leverage against gap, over the seeds", leverage_against_gap(table))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
