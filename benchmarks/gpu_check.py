"""Everything that needs a GPU, in one command and with no download.

    python benchmarks/gpu_check.py [--tiny] [--only CHECK]...

It runs the GPU tests, races the peers, and takes a request through its stages, on random weights of
the shapes of Llama-3.2-1B and Llama-3.1-8B. A part that fails does not stop the others.
"""

import os
import subprocess
import sys
import time
import traceback
from functools import cache, cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import pandas as pd
import speed
import torch
from stand_ins import LLAMA_1B, LLAMA_8B, TINY, save_random_llama, write_rows

import llm_unlearn
from llm_unlearn.model.source import Source
from llm_unlearn.runtime.memory import PeakMemory

TESTS = Path(__file__).parents[1] / "tests" / "test_gpu.py"
WORDS = 16  # in an answer, which makes a row about as long as one of TOFU's


class Checks:
    """The methods in `CHECKS` return their parts by name. A part yields lines of the table."""

    def __init__(self, folder, tiny):
        self.folder, self.tiny = folder, tiny
        self.rows = {
            name: write_rows(folder / f"{name}.jsonl", 8 if tiny else count, WORDS, seed)
            for seed, (name, count) in enumerate(
                {"forget": 40, "retain": 400, "holdout": 40}.items()
            )
        }
        self.model = cache(self._save_model)

    def tests(self):
        def run():
            words = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", TESTS]
            done = subprocess.run(words, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(done.stdout)
            yield {"result": done.stdout.splitlines()[-1]}

        return {"tests/test_gpu.py": run}

    def race(self, works, uses_graphs=False):
        def run(work):
            self._bench.uses_graphs = uses_graphs and torch.cuda.is_available()
            for line in speed.WORK[work](self._bench):
                result = f"{line['ratio']} times as fast, at {line['share of peak']:.0%} of peak"
                what = f"{work} against {line['peer']}"
                yield {"what": what, "result": result, "seconds": line["ours"]}

        return {work: partial(run, work) for work in works}

    def request(self, size):
        """One deletion request. Random weights learn little, so no verdict means anything."""
        out = self.folder / size
        rows = {name: self.rows[name] for name in ("forget", "retain")}
        table = self.folder / "all.jsonl"
        table.write_text("\n".join(Path(file).read_text() for file in rows.values()))
        short = self.tiny or size == "8B"  # only its memory is wanted
        settings = {"finetune.epochs": 1 if short else 5, "audit.retain_rows": 48}
        settings |= {"audit.max_new_tokens": 4, "audit.relearning_epochs": 1} if short else {}
        common = {"overrides": settings | {"outcome.strict": False}}
        original, unlearned = {"adapter": out / "original"}, {"adapter": out / "unlearned"}
        stages = {
            "finetune": {"data": table, "out": original["adapter"]},
            "rank": rows | original | {"out": out / "ranking.csv"},
            "unlearn": rows | original | {"out": unlearned["adapter"]},
            "audit": rows | unlearned | {"holdout": self.rows["holdout"], "out": out / "audit"},
            "export": unlearned | {"out": out / "merged"},
        }

        def run(stage):
            model = self.model(size)
            torch.cuda.empty_cache()
            with PeakMemory() as peak:
                work = partial(getattr(llm_unlearn, stage), model=model, **common, **stages[stage])
                seconds, _ = speed.timed(work)
            yield {"result": f"{peak.bytes / 1e9:.1f} GB", "seconds": seconds}

        chosen = ("finetune", "unlearn", "audit") if size == "8B" else stages
        return {stage: partial(run, stage) for stage in chosen}

    @cached_property
    def _bench(self):
        model, adapter, rows = self.model("1B"), self.folder / "raced", self.rows["retain"]
        llm_unlearn.finetune(model, rows, adapter, overrides=["finetune.epochs=1"])
        rows = write_rows(self.folder / "raced.jsonl", 1024, WORDS, seed=3)
        scale, rounds = (1, 1) if self.tiny else (12, 3)
        bench = speed.Bench(Source(str(model), str(adapter)), rows, scale, "auto", rounds)
        bench.sizes, bench.attention = [speed.BATCH], "sdpa"
        return bench

    def _save_model(self, size):
        shape = TINY if self.tiny else {"1B": LLAMA_1B, "8B": LLAMA_8B}[size]
        return save_random_llama(self.folder / f"model-{size}", shape)


CHECKS = {
    "tests": Checks.tests,
    "race": partial(Checks.race, works=["finetune", "npo", "nll"]),
    "1B": partial(Checks.request, size="1B"),
    "8B": partial(Checks.request, size="8B"),
    # Last, since a failed capture can leave the GPU unusable to this process.
    "graphs": partial(Checks.race, works=["finetune"], uses_graphs=True),
}


def lines_of(what, part):
    try:
        yield from ({"what": what} | line for line in part())
    except Exception:
        traceback.print_exc()
        yield {"what": what, "result": "FAILED"}


@click.command(help=__doc__)
@click.option("--tiny", is_flag=True, help="Rehearse with tiny shapes, which a CPU can do.")
@click.option("--only", multiple=True, type=click.Choice(list(CHECKS)))
def main(tiny, only):
    if not (tiny or torch.cuda.is_available()):
        raise click.ClickException("PyTorch sees no GPU. To rehearse without one, give --tiny.")
    lines, started = [], time.perf_counter()
    with TemporaryDirectory() as folder:
        os.environ["LLM_UNLEARN_KEY_FILE"] = f"{folder}/key"
        checks = Checks(Path(folder), tiny)
        for name in only or CHECKS:
            for what, part in CHECKS[name](checks).items():
                for line in lines_of(what, part):
                    lines.append({"check": name, **line})
                    click.echo(f"{time.perf_counter() - started:.0f} s: {lines[-1]}", err=True)
    click.echo(pd.DataFrame(lines).to_markdown(index=False, floatfmt=".1f").replace("nan", "   "))
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    click.echo(f"\n{device}, torch {torch.__version__}, {time.perf_counter() - started:.0f} s")
    sys.exit(any(line["result"] == "FAILED" for line in lines))


if __name__ == "__main__":
    main()
