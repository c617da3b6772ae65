"""Search for each baseline's best settings, on other authors than those that are reported.

\b
    python benchmarks/tuning.py TUNING_RUN [METHOD]... [--trials N]

The run needs only its stage `finetune`. Trials are kept in it, so a search can be continued, and
several processes can share one. To make a trial cheap, it has a quarter of the rows and of the
batch size, and half of the learning rate. The settings that are printed are for the full size.
"""

import shutil
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import optuna
import pandas as pd
from optuna.storages.journal import JournalFileBackend, JournalStorage
from removal_bench import FOLDER, Bench

from llm_unlearn import NumericalError

EVERY, BATCH_SIZE, RATE = 4, 2, 0.5
RANDOM_TRIALS = 5
ROWS_A_FORGET_ROW = 24  # that a method may train on, which costs about as much as `erase`
OVERSHOOT, MAX_DAMAGE, DAMAGE_PENALTY = 1.2, 0.03, 10

# Ranges of numbers, which are searched on a logarithmic scale, and lists of choices.
WITH_A_LOSS = {"lr": (4e-4, 3e-3), "forget_weight": (0.03, 1), "retain_ratio": [2, 3, 5]}
TO_THE_END = {"until_forgotten": [True, False], "schedule": ["constant", "linear"]}
SPACES = {
    "npo": WITH_A_LOSS | TO_THE_END | {"beta": (0.02, 0.3)},
    "simnpo": WITH_A_LOSS | TO_THE_END | {"beta": (1, 8), "delta": (1, 3)},
    "graddiff": WITH_A_LOSS | {"until_forgotten": [True]},  # its loss has no floor
    "shrink": {"factor": (0.01, 0.6), "lr": (5e-4, 5e-3)},
}
USUAL = {"lr": 9e-4, "retain_ratio": 3, "until_forgotten": True, "schedule": "constant"}
FIRST_TRIALS = {
    "npo": USUAL | {"forget_weight": 0.15, "beta": 0.08},
    "simnpo": USUAL | {"forget_weight": 0.25, "beta": 2.5, "delta": 1.0},
    "graddiff": USUAL | {"forget_weight": 0.15},
    "shrink": {"factor": 0.05, "lr": 2.6e-3},
}


def suggested(trial, space):
    settings = {
        name: trial.suggest_categorical(name, values)
        if isinstance(values, list)
        else float(f"{trial.suggest_float(name, *values, log=True):.2g}")
        for name, values in space.items()
    }
    if ratio := settings.get("retain_ratio"):
        settings["epochs"] = ROWS_A_FORGET_ROW // (1 + ratio)
    return settings


def measured(bench, adapter, scratch):
    """`relearned` is the NLL of half of the forget rows, after training on the other half.

    That attack is none of the audit's. A few steps on single rows would be too weak to tell
    hiding from removal.
    """
    bare = shutil.copytree(adapter, scratch / "bare", ignore=shutil.ignore_patterns("forgotten.*"))
    taught, judged = bench.forget[::2], bench.forget[1::2]
    attacked = bench.train(bare, taught, scratch / "attacked", epochs=10, lr=5e-4, batch_size=5)
    return {
        "forget": bench.nll(adapter, bench.forget).mean(),
        "relearned": bench.nll(attacked, judged).mean(),
        "damage": bench.rise(adapter, bench.retain[::3]).clip(0).mean(),
    }


def score(figures, unseen):
    """The NLL after relearning, less penalties for damage and for going far past `unseen`."""
    conspicuous = max(figures["forget"] - OVERSHOOT * unseen, 0)
    damaging = DAMAGE_PENALTY * max(figures["damage"] - MAX_DAMAGE, 0)
    return figures["relearned"] - conspicuous - damaging


def tried(bench, method, trial):
    settings = suggested(trial, SPACES[method])
    small = settings | {"lr": RATE * settings["lr"], "batch_size": BATCH_SIZE}
    with TemporaryDirectory() as scratch:
        bench.unlearn(method, small, 0, out := Path(scratch) / "out")
        figures = measured(bench, out, Path(scratch))
    for name, value in (figures | {"settings": settings}).items():
        trial.set_user_attr(name, value)
    return score(figures, bench.original_nll(bench.holdout).mean())


def study_of(bench, method):
    storage = JournalStorage(JournalFileBackend(str(bench.results / "trials.log")))
    return optuna.create_study(
        storage=storage, study_name=method, direction="maximize", load_if_exists=True
    )


def finished(study):
    return study.get_trials(states=[optuna.trial.TrialState.COMPLETE])


@click.command(help=__doc__)
@FOLDER
@click.argument("methods", nargs=-1, type=click.Choice(list(SPACES)))
@click.option("--trials", default=24, help="For each method. With 0, only print what was found.")
def main(folder, methods, trials):
    bench = Bench(folder, EVERY)
    studies = {method: study_of(bench, method) for method in methods or SPACES}
    for number in range(trials):  # in turns, so that a search that is cut short is still even
        for method, study in studies.items():
            if len(finished(study)) <= number:
                seed = len(study.trials)
                if not number:  # also if an earlier attempt at it was cut off
                    study.enqueue_trial(FIRST_TRIALS[method])
                study.sampler = optuna.samplers.TPESampler(
                    n_startup_trials=RANDOM_TRIALS, seed=seed
                )
                study.optimize(partial(tried, bench, method), n_trials=1, catch=NumericalError)
    for method, study in studies.items():
        lines = [{"trial": t.number, "score": t.value} | t.user_attrs for t in finished(study)]
        click.echo(f"{method}\n\n{pd.DataFrame(lines).to_markdown(index=False, floatfmt='.3g')}\n")


if __name__ == "__main__":
    main()
