"""The memory of a sharded model: measured on random weights, and calculated for larger ones.

\b
    python benchmarks/sharding.py measure [--processes N]... [KEY=VALUE]...
    python benchmarks/sharding.py plan
"""

import os
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import pandas as pd
import psutil
from stand_ins import LLAMA_1B, LLAMA_8B, LLAMA_70B, save_random_llama
from transformers import LlamaConfig

from llm_unlearn.data.tokens import Example
from llm_unlearn.model.forward import row_nll
from llm_unlearn.model.loader import ModelLoader
from llm_unlearn.model.memory_plan import Plan
from llm_unlearn.model.source import Source
from llm_unlearn.recipe.reading import load_recipe
from llm_unlearn.runtime import distributed

SHAPES = {"1B": LLAMA_1B, "8B": LLAMA_8B, "70B": LLAMA_70B}
SETTINGS = {
    "LoRA": {},
    "LoRA, `nf4`": {"is_quantized": True},
    "LoRA, 8 shards": {"shards": 8},
    "All weights": {"trains_all": True},
    "All weights, 8 shards": {"trains_all": True, "shards": 8},
    "All weights, 32 shards": {"trains_all": True, "shards": 32},
}


@click.group(help=__doc__)
def main():
    pass


@main.command()
@click.option("--processes", multiple=True, default=[1, 2])
@click.argument("overrides", nargs=-1)
def measure(processes, overrides):
    """Each process's own memory on the CPU, with a Llama of 1.04 billion random weights."""
    with TemporaryDirectory() as folder:
        save_random_llama(folder, LLAMA_1B | {"vocab_size": 32_000})
        for count in processes:
            launch = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={count}"]
            words = [
                sys.executable,
                *launch,
                __file__,
                "worker",
                folder,
                f"model.shard={count > 1}",
            ]
            # With a fixed threshold, malloc gives freed tensors back to the system.
            environment = os.environ | {
                "ACCELERATE_USE_CPU": "1",
                "MALLOC_MMAP_THRESHOLD_": "1000000",
            }
            subprocess.run([*words, *overrides], env=environment, check=True)


@main.command(hidden=True)
@click.argument("folder")
@click.argument("overrides", nargs=-1)
def worker(folder, overrides):
    def private():
        """Without the mapped checkpoint, which the system shares and can drop at any time."""
        memory = psutil.Process().memory_info()
        return (memory.rss - memory.shared) / 1e9

    def sample():
        while True:
            samples.append(private())
            time.sleep(0.01)

    loader = ModelLoader(load_recipe(None, ["model.dtype=float32", *overrides]), Source(folder))
    samples = [start := private()]
    threading.Thread(target=sample, daemon=True).start()
    model = loader.frozen()
    nll = row_nll(model, [Example(tuple(range(n, n + 16)), 8) for n in range(4)]).mean()
    click.echo(
        f"process {distributed.rank()} of {distributed.world_size()}: NLL {nll:.5f}, "
        f"holds {private() - start:.2f} GB, and {max(samples) - start:.2f} GB at its peak"
    )


@main.command()
def plan():
    """The gigabytes that each GPU needs in bfloat16, for unlearning and for the audit."""
    table = {}
    for size, shape in SHAPES.items():
        with TemporaryDirectory() as folder:
            LlamaConfig(**shape).save_pretrained(Path(folder))
            recipe = load_recipe(None, ["model.dtype=bfloat16", "model.batch_tokens=4096"])
            base = Plan.of(ModelLoader(recipe, Source(folder)))
        plans = {name: replace(base, **changes) for name, changes in SETTINGS.items()}
        table[size] = {
            name: f"{each.needs('unlearning') / 1e9:.0f}, {each.needs('an audit') / 1e9:.0f}"
            for name, each in plans.items()
        }
    click.echo(pd.DataFrame(table).to_markdown())


if __name__ == "__main__":
    main()
