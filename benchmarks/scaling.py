"""How time and memory grow with the rows, through each interface, start-up included.

    python benchmarks/scaling.py [--model MODEL] [--command rank] [--rows N]... [KEY=VALUE]...

The rows are the first of --data, or else random words. The default model is a tiny random Llama.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import pandas as pd
from stand_ins import TINY, save_random_llama, write_rows

LAUNCH = "-m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port 0"
FUNCTION = (
    "import sys, json, llm_unlearn; getattr(llm_unlearn, sys.argv[1])(**json.loads(sys.argv[2]))"
)
INTERFACES = ["command", "python", "two processes"]


def cost(interface, command, options, overrides):
    """Seconds, and the largest process's peak memory."""
    flags = [word for name, value in options.items() for word in (f"--{name}", value)]
    words, environment = ["-m", "llm_unlearn", command, *flags, *overrides], dict(os.environ)
    if interface == "python":
        words = ["-c", FUNCTION, command, json.dumps(options | {"overrides": overrides})]
    if interface == "two processes":
        words = [*LAUNCH.split(), "--num_machines", "1", *words]
        environment |= {"ACCELERATE_USE_CPU": "1", "OMP_NUM_THREADS": "1"}
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *words], env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise click.ClickException(f"{command} failed through the interface {interface}.")
    return {"seconds": time.perf_counter() - started, "GB": usage.ru_maxrss / 1e6}


@click.command(help=__doc__)
@click.option("--model")
@click.option("--command", default="rank", type=click.Choice(["rank", "measure", "finetune"]))
@click.option("--rows", multiple=True, default=[4000, 40000])
@click.option("--data", type=click.Path(exists=True, path_type=Path), help="JSON Lines.")
@click.option("--words", default=16, help="In an answer.")
@click.option("--interface", "interfaces", multiple=True, type=click.Choice(INTERFACES))
@click.argument("overrides", nargs=-1)
def main(model, command, rows, data, words, interfaces, overrides):
    lines = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        options = {"model": model or str(save_random_llama(folder / "model", TINY))}
        if command == "rank":
            options["forget"] = write_rows(folder / "forget.jsonl", 16, words, seed=1)
        for count in rows:
            table = folder / "rows.jsonl"
            if data:
                table.write_text("\n".join(data.read_text().splitlines()[:count]))
            else:
                write_rows(table, count, words, seed=0)
            options["retain" if command == "rank" else "data"] = str(table)
            for interface in interfaces or INTERFACES:
                out = {"out": str(folder / str(len(lines)) / "out.csv")}
                found = cost(interface, command, options | out, overrides)
                lines.append({"rows": count, "interface": interface, **found})
    click.echo(pd.DataFrame(lines).to_markdown(index=False, floatfmt=".3g"))


if __name__ == "__main__":
    main()
