"""Results as text for a terminal."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

    from llm_unlearn.stages.pipeline import RunResult


def at_risk(ranking: pd.DataFrame, rows: int = 10, method: str = "") -> str:
    top = ranking[ranking["split"] == "retain"].head(rows)
    shown = top[[name for name in ("id", "risk", "blame", "question") if name in top]]
    return f"Retain rows most at risk{method and f' under {method}'}\n{_table(shown)}"


def correlations(table: pd.DataFrame) -> str:
    """A line for each method, split and target: the mean over seeds, where there is one."""
    from llm_unlearn.metrics.evaluator import headline

    lines = headline(table)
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


def verdicts(audits: dict[str, dict]) -> str:
    import pandas as pd

    def cell(answer: dict) -> str:
        word = {True: "pass", False: "FAIL", None: "unknown"}[answer["passed"]]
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
        by_method = result.ranking.groupby("method", sort=False)
        parts += [at_risk(table, 5, method) for method, table in by_method]
    if result.audits:
        parts.append(verdicts(result.audits))
    places = f"Run folder: {result.folder}" + (
        f"\nReport: {result.report}" if result.report else ""
    )
    return "\n\n".join(filter(None, [*parts, *result.faults, places]))


def _table(table: pd.DataFrame) -> str:
    def plain(cell: object) -> object:
        """Users' text must not move the cursor or change colours."""
        if not isinstance(cell, str):
            return cell
        text = "".join(character if character.isprintable() else " " for character in cell)
        return text if len(text) <= 70 else f"{text[:67]}..."

    return table.map(plain).rename(columns=plain).to_string(index=False, float_format="%.3f")
