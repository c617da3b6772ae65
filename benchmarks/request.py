"""A whole deletion request, stage by stage and through each interface, start-up included.

    python benchmarks/request.py [--model MODEL] [--rows N]... [--words N]... [KEY=VALUE]...

The rows are random words, and the default model is a tiny random Llama, so no verdict means
anything. A fine-tuning by one process comes first, which is about what retraining would cost.
"""

from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import pandas as pd
from scaling import INTERFACES, cost
from stand_ins import TINY, save_random_llama, write_rows

FORGET_ROWS = 8


def stages(model, rows, original, out):
    """The options of each command of docs/request.md."""
    before, after = ({"model": model, "adapter": str(x)} for x in (original, out / "unlearned"))
    return {
        "rank": before | rows | {"out": str(out / "ranking.csv")},
        "unlearn": before | rows | {"out": after["adapter"]},
        "audit": after | rows | {"out": str(out / "audit")},
        "export": after | {"out": str(out / "merged")},
    }


def requests(folder, model, count, words, interfaces, overrides):
    """A line of seconds for each interface."""
    sizes = {"forget": FORGET_ROWS, "retain": count, "holdout": FORGET_ROWS}
    rows = {
        name: write_rows(folder / f"{name}.jsonl", size, words, seed)
        for seed, (name, size) in enumerate(sizes.items())
    }
    settings = [f"audit.holdout={rows.pop('holdout')}", "outcome.strict=false", *overrides]
    table, original = folder / "all.jsonl", folder / "original"
    table.write_text("\n".join(Path(file).read_text() for file in rows.values()))
    options = {"model": model, "data": str(table), "out": str(original)}
    training = cost("command", "finetune", options, overrides)["seconds"]
    for number, interface in enumerate(interfaces):
        out = folder / str(number)
        seconds = {
            command: cost(interface, command, own, [*settings, f"curvature.dir={out}/store"])[
                "seconds"
            ]
            for command, own in stages(model, rows, original, out).items()
        }
        totals = {"all": sum(seconds.values()), "finetune": training}
        yield {"rows": count, "words": words, "interface": interface} | seconds | totals


@click.command(help=__doc__)
@click.option("--model")
@click.option("--rows", multiple=True, default=[200, 2000], help="To keep.")
@click.option("--words", multiple=True, default=[16], help="In an answer.")
@click.option("--interface", "interfaces", multiple=True, type=click.Choice(INTERFACES))
@click.argument("overrides", nargs=-1)
def main(model, rows, words, interfaces, overrides):
    lines = []
    with TemporaryDirectory() as name:
        model = model or str(save_random_llama(Path(name) / "model", TINY))
        for count, length in product(rows, words):
            (folder := Path(name) / f"{count}-{length}").mkdir()
            for line in requests(folder, model, count, length, interfaces or INTERFACES, overrides):
                lines.append(line)
                click.echo(line, err=True)
    click.echo(pd.DataFrame(lines).to_markdown(index=False, floatfmt=".0f"))


if __name__ == "__main__":
    main()
