"""`rank`: rows by their risk, before anything is unlearned."""

import pandas as pd

from llm_unlearn.commands.job import Job
from llm_unlearn.commands.methods import checked_configs, runner_for
from llm_unlearn.scores.stored import row_keys
from llm_unlearn.scores.table import SCORES
from llm_unlearn.unlearning.config import MethodConfig
from llm_unlearn.unlearning.runner import MethodRunner


def rank(job: Job) -> pd.DataFrame:
    (config,) = checked_configs(job, [job.recipe.unlearn.method])
    runner = runner_for(job, job.split_loader)
    runner.check_ranking(config)
    runner.check(config)
    return ranking(job, score_rows(runner, config))


def score_rows(runner: MethodRunner, config: MethodConfig) -> pd.DataFrame:
    """Return `split`, `id` and a column for each of `rank.scores`."""
    table = row_keys(runner.request)
    for name in runner.recipe.rank.scores:
        table = table.assign(**SCORES[name](runner, config))
    return table[sorted(table, key=lambda name: name == "blame")]


def ranking(job: Job, scores: pd.DataFrame) -> pd.DataFrame:
    """Retain rows and then forget rows, each from the highest risk down, with any public text."""
    request, shows_all = job.request, job.recipe.data.show_forget_text
    is_public = [False] * len(request.forget) + [
        r.id not in request.revealing for r in request.retain
    ]
    table = scores.rename(columns={job.recipe.rank.scores[0]: "risk"})
    table[["question", "answer"]] = [
        (row.question, row.answer) if public or shows_all else ("", "")
        for row, public in zip(request.forget + request.retain, is_public, strict=True)
    ]
    table = table.sort_values(["split", "risk"], ascending=False, kind="stable")
    table["rank"] = table.groupby("split").cumcount() + 1
    first = ["id", "split", "rank", "risk"]
    return table[first + [name for name in table if name not in first]].reset_index(drop=True)
