"""A run's correlations as the Markdown tables of docs/results.md.

python benchmarks/results.py RUN_FOLDER
"""

import sys
from pathlib import Path

import pandas as pd

from llm_unlearn import correlate
from llm_unlearn.data.tables import read_table


def show(title, table):
    print(f"\n{title}\n\n{table.to_markdown(index=False)}")


def by_method(lines, index, cell):
    wide = lines.assign(cell=lines.apply(cell, axis=1)).pivot_table(
        index=index, columns="method", values="cell", aggfunc=" / ".join, sort=False
    )
    return wide.reset_index()


def main(folder):
    scores, shifts = read_table(folder / "scores.csv"), read_table(folder / "shifts.csv")
    # The default's forecast is its run with seed 0, which would be no test of it.
    shifts = shifts.query("method != 'erase' or seed != 0")
    table = correlate(scores, shifts)
    mean, seeds = table[table["seed"] == "mean"], table[table["seed"] != "mean"]
    with_interval = "{0.spearman:.2f} [{0.ci_low:.2f}, {0.ci_high:.2f}]".format
    for target in table["target"].unique():
        chosen = mean[mean["target"] == target]
        show(f"{target}, mean over seeds", by_method(chosen, ["split", "score"], with_interval))
        noise = "{0.seed_spearman:.2f}, {0.ceiling:.2f}".format
        own = chosen[chosen["score"] == "forecast"]
        show(f"{target}: seed to seed, ceiling", by_method(own, ["split"], noise))
        each = by_method(
            seeds[seeds["target"] == target], ["split", "score"], "{.spearman:.2f}".format
        )
        show(f"{target}, each seed", each)

    leads = pd.concat(
        correlate(scores[["method", "split", "id", "forecast", baseline]], shifts)
        for baseline in ("leverage", "pilot")
    ).query("seed == 'mean' and target == 'shift' and score == 'forecast'")
    lead = "{0.lead:+.2f} [{0.lead_ci_low:.2f}, {0.lead_ci_high:.2f}]".format
    show("forecast's lead", by_method(leads, ["split", "best_baseline"], lead))

    shift = mean[mean["target"] == "shift"]
    precision = by_method(shift, ["split", "score"], "{.precision_top10:.2f}".format)
    show("precision in the top 10%", precision)
    fit = "{0.slope:.2f}, {0.bias:+.2f}, {0.mean_error:.2f}".format
    show("slope, bias, mean error", by_method(shift.query("score == 'forecast'"), ["split"], fit))
    columns = ["before", "after", "retrained", "shift"]
    show("mean NLL", shifts.groupby(["split", "method"])[columns].mean().round(2).reset_index())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
