"""A table as LaTeX that needs only the `booktabs` package."""

from collections.abc import Iterable

import pandas as pd

ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[*"},  # or `\\` would read it as an option
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "–": "--",
}


def tabular(table: pd.DataFrame, left_aligned: Iterable[str]) -> str:
    """Every cell is text, and stays so: no character in it has a meaning to LaTeX."""

    def line(cells: Iterable[str]) -> str:
        return " & ".join(map(_escaped, cells)) + r" \\"

    columns = "".join("l" if name in left_aligned else "r" for name in table)
    head = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", line(table.columns), r"\midrule"]
    return "\n".join([*head, *map(line, table.to_numpy()), r"\bottomrule", r"\end{tabular}", ""])


def _escaped(text: str) -> str:
    return "".join(ESCAPES.get(x, x) if x.isprintable() else " " for x in text)
