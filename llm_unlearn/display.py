"""Results as text for a terminal."""

import shlex
from pathlib import Path
from textwrap import fill

lazy import pandas as pd

from llm_unlearn.errors import first_few
lazy from llm_unlearn.commands.run import RunResult
lazy from llm_unlearn.metrics.at_risk import rows_at_risk
lazy from llm_unlearn.metrics.score_evaluation import headline
lazy from llm_unlearn.reporting.at_risk import finding
lazy from llm_unlearn.reporting.results import with_titles
lazy from llm_unlearn.unlearning.outcome import Outcome

WORDS = {True: "pass", False: "FAIL", None: "unknown"}


def at_risk(ranking: pd.DataFrame, rows: int = 10, method: str = "") -> str:
    """The top of a ranking. Of a forecast, only the rows that are really at risk."""
    top, title = rows_at_risk(ranking), finding(ranking, method)
    shown = top[[name for name in ("id", "risk", "blame", "question") if name in top]]
    return title if top.empty else f"{title}\n{_table(shown.head(rows))}"


def correlations(table: pd.DataFrame) -> str:
    """A line for each method, split and target: the mean over seeds, where there is one."""
    lines = headline(with_titles(table))
    cells = [
        f"{line.spearman:.2f} [{line.ci_low:.2f}, {line.ci_high:.2f}]"
        for line in lines.itertuples()
    ]
    wide = lines.assign(cell=cells).pivot(
        index=["target", "split", "method"], columns="score", values="cell"
    )
    wide = wide[lines["score"].unique()].sort_index(
        level=["target", "split"], ascending=False, sort_remaining=False
    )
    return f"Spearman correlation [95% interval]\n{_table(wide.reset_index())}"


def verdict(audit: dict) -> str:
    """One model's verdict, with a sentence for each question and what to do next."""
    paragraphs = []
    for question, answer in audit["verdict"].items():
        text = " ".join(filter(None, [answer["reason"], answer["next_step"]]))
        text += f" Rows: {first_few(answer['failed_ids'], 10)}." if answer["failed_ids"] else ""
        head = f"{question:<17}{WORDS[answer['passed']]:<9}"
        paragraphs.append(fill(text, 100, initial_indent=head, subsequent_indent=" " * len(head)))
    return "\n".join(["Verdict", *paragraphs])


def verdicts(audits: dict[str, dict]) -> str:
    """Several models' verdicts, as a table."""

    def cell(answer: dict) -> str:
        word = WORDS[answer["passed"]]
        return word if answer["value"] is None else f"{word} {answer['value']:.2f}"

    lines = [
        {"model": name} | {question: cell(a) for question, a in audit["verdict"].items()}
        for name, audit in audits.items()
    ]
    return f"Verdict\n{_table(pd.DataFrame(lines))}"


def run_summary(result: RunResult) -> str:
    parts = ["\n".join(f"{name}: {outcome}" for name, outcome in result.outcomes.items())]
    if result.correlations is not None:
        parts.append(correlations(result.correlations))
    if result.ranking is not None:
        by_method = with_titles(result.ranking).groupby("method", sort=False)
        parts += [
            at_risk(table.dropna(axis=1, how="all"), 5, method) for method, table in by_method
        ]
    if result.audits:
        parts.append(verdicts(result.audits))
    places = f"Run folder: {result.folder}" + (
        f"\nReport: {result.report}" if result.report else ""
    )
    ending = f"{places}\n{_next_after_run(result)}"
    return "\n\n".join(filter(None, [*parts, *result.faults, ending]))


def next_after_rank(ranking: pd.DataFrame, out: str) -> str:
    step = "Next: run `llm-unlearn unlearn` on the same model and rows."
    if rows_at_risk(ranking).empty:
        return step
    return f"{step} To protect the rows above, add {shlex.quote(f'protect.ranking={out}')}."


def next_after_unlearn(outcome: Outcome, out: str) -> str:
    if outcome.fault:
        return "Next: do not use this result. Do as the warning says, and unlearn again."
    option = "--adapter" if (Path(out) / "adapter_config.json").is_file() else "--model"
    return f"Next: run `llm-unlearn audit` on the same rows, with {option} {shlex.quote(out)}."


def next_after_audit(audit: dict) -> str:
    answers = {question: answer["passed"] for question, answer in audit["verdict"].items()}
    failed = [question for question, passed in answers.items() if passed is False]
    if unmet := failed or ["forgotten"] * (answers["forgotten"] is None):
        return f"Next: follow the advice above under {', '.join(unmet)}, and audit again."
    if audit["about"]["model"]["adapter"]:
        return "Next: keep the report, and merge the adapter with `llm-unlearn export`."
    return "Next: keep the report, and put this model in the place of the old one."


def _next_after_run(result: RunResult) -> str:
    if not result.report or not result.outcomes:
        return "Next: finish the run with the same command, without --stages and --trial."
    if len(result.faults) == len(result.outcomes):
        return "Next: change the settings as the lines above say, and run again."
    if not result.audits:
        return "Next: run again with audit.enabled=true, to see whether the rows can be recovered."
    if len(result.outcomes) > 1:
        folder, out = (shlex.quote(f"{result.folder}{end}") for end in ("", "-compared"))
        return f"Next: compare the unlearnings with `llm-unlearn report {folder} --out {out}`."
    return "Next: open the report, which explains each answer of the verdict."


def _table(table: pd.DataFrame) -> str:
    def plain(cell: object) -> object:
        """Users' text must not move the cursor or change colours."""
        if not isinstance(cell, str):
            return cell
        text = "".join(character if character.isprintable() else " " for character in cell)
        return text if len(text) <= 70 else f"{text[:67]}..."

    return table.map(plain).rename(columns=plain).to_string(index=False, float_format="%.3f")
