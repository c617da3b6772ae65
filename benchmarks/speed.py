"""Our speed beside the peers', on one model, the same rows, precision and threads.

    python benchmarks/speed.py --adapter ADAPTER --data FILE [--only WORK]...
    python benchmarks/speed.py --random-1b

Each peer gets the best of several batch sizes, and must give our numbers. The sides take turns,
and each one's median counts. Loading is not timed.
"""

import logging
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import click
import pandas as pd
import torch
from peers import padded, trainer
from scipy.stats import spearmanr
from stand_ins import QUICKSTART, save_random_llama
lazy from peers import sft  # which needs TRL

from llm_unlearn import finetune
from llm_unlearn.benchmarks.tofu.evaluation import evaluate
from llm_unlearn.curvature.fitting import KINDS
from llm_unlearn.data.batches import Layout, collate
from llm_unlearn.data.rows import sample
from llm_unlearn.data.sources import load_rows
from llm_unlearn.data.variants import row_variants
from llm_unlearn.metrics.evaluator import Evaluator
from llm_unlearn.model.forward import row_nll
from llm_unlearn.model.loader import ModelLoader
from llm_unlearn.model.loading import load_network
from llm_unlearn.model.source import Source
from llm_unlearn.recipe.settings import Recipe, UnlearnSettings
from llm_unlearn.runtime import distributed
from llm_unlearn.runtime.memory import PeakMemory
from llm_unlearn.scores.leverage import influence_scores
from llm_unlearn.training.loop import train
from llm_unlearn.training.phases import finetuning
from llm_unlearn.unlearning.inputs import MethodInputs
from llm_unlearn.unlearning.methods import configure

BATCH = 8
INFLUENCE_PEERS = {"kronfluence": "peers.kronfluence_kfac", "bergson": "peers.bergson_kfac"}


def timed(work, *arguments):
    started = time.perf_counter()
    result = work(*arguments)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started, result


def fastest(work, sizes):
    return min(sizes, key=lambda size: timed(work, size)[0])


def compared(ours, theirs):
    """Both sides' median seconds, and their ratio with its range over the rounds."""
    ratios = [b / a for a, b in zip(ours, theirs, strict=True)]
    ratio = f"{median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})"
    return {"ratio": ratio, "ours": median(ours), "theirs": median(theirs)}


def require_same(work, ours, theirs, tolerance):
    gap = ((ours - theirs).norm() / theirs.norm()).item()
    if not gap <= tolerance:
        raise click.ClickException(f"{work}: the two sides differ by {gap:.2g} of the result.")
    return gap


@dataclass
class Bench:
    source: Source
    data: str
    scale: int
    dtype: str
    repeats: int = 1
    sizes: Sequence[int] = (8, 4, 2)  # of the Trainer's micro-batches, to choose from
    uses_graphs: bool = False  # in our training

    def race(self, *sides):
        """Each side's seconds in every round, and its last result. A side returns one of each."""
        rounds = [[side() for side in sides] for _ in range(self.repeats)]
        return [([s for s, _ in own], own[-1][1]) for own in zip(*rounds, strict=True)]

    @cached_property
    def loader(self):
        return ModelLoader(Recipe(model={"dtype": self.dtype}), self.source)

    def rows(self, count):
        return sample(load_rows(self.data), count * self.scale)

    def examples(self, count):
        return self.loader.examples(self.rows(count))

    def plain(self, merged=False, attention=None):
        """As transformers and peft give it. Merged in half precision, it would be another model."""
        network = load_network(self.loader.source, self.loader.dtype, distributed.device()).eval()
        network.set_attn_implementation(attention or self.attention)
        return network.merge_and_unload() if merged and network.dtype.itemsize >= 4 else network

    @property
    def one_step(self):
        return finetuning(self.examples(BATCH)[:BATCH], 1, 1e-4, BATCH, 0)

    @cached_property
    def attention(self):
        """The peers' faster kind. On a CPU, SDPA in half precision can be very slow."""
        seconds = {
            kind: trainer.train(self.plain(attention=kind), None, self.one_step, "nll", "padded", 4)
            for kind in ("sdpa", "eager", "sdpa")  # the first warms up
        }
        return min(seconds, key=seconds.get)

    @property
    def tolerance(self):
        return 0.02 if self.loader.dtype == torch.float32 else 0.3

    @cached_property
    def peak(self):
        """Floating-point operations a second in a large matrix product."""
        size = 8192 if torch.cuda.is_available() else 2048
        matrix = torch.randn(size, size, dtype=self.loader.dtype, device=distributed.device())
        return 2 * size**3 / min(timed(torch.mm, matrix, matrix)[0] for _ in range(5))

    def pace(self, model, batches, seconds, passes):
        """Only products with the base model's weights count as useful, for tokens that we run."""
        head = model.network.get_output_embeddings().weight.numel()
        body = sum(
            layer.weight.numel()
            for name, layer in model.network.named_modules()
            if type(layer) is torch.nn.Linear and "lora" not in name
        )
        run = [collate(sorted(b, key=lambda e: e.ids), Layout.SHARED, "cpu") for b in batches]
        work = sum(2 * ((body - head) * b.ids.numel() + head * len(b.labels)) for b in run)
        return {
            "tokens/s": sum(len(e.ids) for batch in batches for e in batch) / seconds,
            "share of peak": passes * work / seconds / self.peak,
        }

    @cached_property
    def micro_batches(self):
        """The Trainer's best layouts and sizes on one step: padded, and the fastest of the rest."""
        step, network = self.one_step, self.plain()
        seconds = {
            (layout, size): trainer.train(network, None, step, "nll", layout, size)
            for layout in trainer.LAYOUTS
            for size in self.sizes
        }
        ranked = sorted(seconds, key=seconds.get)
        return [next(c for c in ranked if (c[0] == "padded") == wanted) for wanted in (True, False)]


def training(method, bench):
    model, adapter = bench.loader.trainable(0)
    rows = bench.examples(40)
    forget, retain = rows[: BATCH * bench.scale], rows[BATCH * bench.scale :]

    def plan(start_nll=None):
        if method == "nll":
            return finetuning(retain, 1, 2e-4, BATCH, 0)
        config = configure(method, UnlearnSettings(epochs=4))
        return config.phases(MethodInputs(model, adapter, forget, retain, start_nll))[0]

    def ours():
        model.uses_graphs = bench.uses_graphs
        torch.cuda.empty_cache()  # of the peers' memory
        with adapter.restored(), PeakMemory() as peak:
            train(model, adapter, [plan(row_nll(model, forget) if method == "npo" else None)])
            return adapter.vector() - start, peak.bytes / 1e9

    def theirs(layout, size):
        network, reference = bench.plain(), method == "npo" and bench.plain(merged=True)
        seconds = trainer.train(network, reference, objective, method, layout, size)
        end = torch.cat([p.detach().flatten() for p in network.parameters() if p.requires_grad])
        return seconds, end - start

    start, objective = adapter.vector(), plan()
    peers = [partial(theirs, *setting) for setting in bench.micro_batches]
    (seconds, (change, gigabytes)), *others = bench.race(partial(timed, ours), *peers)
    steps = range(len(objective.rates))
    batches = [[t.examples[r] for t in objective.terms for r in t.batches[n]] for n in steps]
    line = bench.pace(model, batches, median(seconds), 2)
    line |= {"our GB": gigabytes} if torch.cuda.is_available() else {}
    for (layout, size), (took, expected) in zip(bench.micro_batches, others, strict=True):
        gap = require_same(method, change, expected, bench.tolerance)
        peer = f"Trainer, {layout}, {size} rows"
        yield {"peer": peer, **compared(seconds, took), "gap": gap} | line


def packing(bench):
    """Fine-tuning against TRL. The rate is next to nothing, so that the losses can be compared."""
    (model, adapter), rows, rate = bench.loader.trainable(0), bench.examples(32), 1e-9

    def theirs(packs, rows=rows):
        return sft.train(bench.plain(), bench.loader.encoder.tokenizer, rows, rate, BATCH, packs)

    theirs(1, rows[:2])  # warms up
    packs = min([1, 2, 4], key=lambda packs: theirs(packs, rows[:BATCH])[0])
    ours = partial(timed, train, model, adapter, [finetuning(rows, 1, rate, BATCH, 0)])
    (seconds, history), (took, loss) = bench.race(ours, partial(theirs, packs))
    own = pd.DataFrame(history).filter(like="_loss").to_numpy().mean()
    gap = require_same("packing", torch.tensor(own), torch.tensor(loss), 0.1)
    yield {"peer": f"SFTTrainer, {packs} packs a step", **compared(seconds, took), "gap": gap}


def measuring(bench):
    model, network, rows = bench.loader.frozen(), bench.plain(merged=True), bench.examples(64)
    size = fastest(partial(padded.row_nll, network, rows[:64]), [64, 32, 16, 8, 4, 2])
    (seconds, ours), (theirs, expected) = bench.race(
        partial(timed, row_nll, model, rows), partial(timed, padded.row_nll, network, rows, size)
    )
    gap = require_same("NLL", ours, expected, bench.tolerance / 10)
    line = {"peer": f"padded, {size} rows", **compared(seconds, theirs), "gap": gap}
    yield line | bench.pace(model, padded.chunks(rows, 16), median(seconds), 1)


def tofu_metrics(bench):
    loader, rows, most = bench.loader, bench.rows(24), 200
    halves = {"forget": rows[::2], "retain": rows[1::2]}
    sets = {x: row_variants(part, loader.examples) for x, part in halves.items()}
    network, few = bench.plain(merged=True), sets["forget"].plain[:12]
    size = fastest(partial(padded.row_nll, network, few), [12, 4, 2])
    together = fastest(lambda n: padded.recall(network, loader.encoder, few, n, 16), [12, 6])
    model = loader.frozen()
    arguments = network, loader.encoder, sets, size, together * bench.scale, most
    (seconds, log), (theirs, expected) = bench.race(
        lambda: timed(evaluate, Evaluator(model, loader.encoder, most), sets, False),
        partial(timed, padded.tofu_metrics, *arguments),
    )
    ours = torch.tensor([log[name]["agg_value"] for name in expected])
    # In half precision a near tie can fall the other way, and change all that is decoded after it.
    tolerance = 0.002 if loader.dtype == torch.float32 else 0.1
    gap = require_same("TOFU", ours, torch.tensor([*expected.values()]), tolerance)
    yield {"peer": f"padded, {size} rows; generate", **compared(seconds, theirs), "gap": gap}


def _leverage_side(bench, module):
    rows = bench.examples(112)
    forget, retain = rows[: len(rows) // 7], rows[len(rows) // 7 :]
    if module is None:
        loaded, kfac = bench.loader.trainable(0), KINDS["kfac"]

        def work():
            curvature = kfac.bind(*loaded, kfac.fit(*loaded, retain[:64], kfac.rank))
            scores = influence_scores(*loaded, curvature, 0.1, forget, retain)
            return scores["leverage"][len(forget) :]
    else:
        logging.disable(logging.INFO)  # bergson logs to standard output
        size = dict(bench.micro_batches)["padded"]
        work = partial(
            import_module(module).leverage, bench.plain(), retain[:64], forget, retain, size
        )
    with PeakMemory() as peak:
        seconds, scores = timed(work)
    return seconds, (peak.bytes / 1e9, scores.tolist())


def leverage(bench):
    """Each side in a process of its own, for its peak memory."""
    assert bench.micro_batches  # chosen here, so that neither side's memory includes the trial
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:

        def apart(module):
            return pool.submit(_leverage_side, bench, module).result()

        sides = [partial(apart, module) for module in [None, *INFLUENCE_PEERS.values()]]
        (ours, (our_memory, scores)), *others = bench.race(*sides)
    for name, (theirs, (memory, dense)) in zip(INFLUENCE_PEERS, others, strict=True):
        line = {"peer": name, **compared(ours, theirs), "our GB": our_memory}
        yield line | {"their GB": memory, "Spearman": spearmanr(scores, dense).statistic}


WORK = {
    "finetune": partial(training, "nll"),
    **{method: partial(training, method) for method in ("graddiff", "simnpo", "npo")},
    "packing": packing,
    "nll": measuring,
    "tofu": tofu_metrics,
    "leverage": leverage,
}


@click.command(help=__doc__)
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--adapter", help="One that has learned the rows; else one is trained first.")
@click.option("--data", default=QUICKSTART, help="Rows with paraphrased and perturbed answers.")
@click.option("--random-1b", is_flag=True, help="Random weights of Llama-3.2-1B's shape.")
@click.option("--scale", default=1, help="Multiplies the number of rows.")
@click.option("--dtype", default="auto", type=click.Choice(["auto", "float32", "bfloat16"]))
@click.option("--repeats", default=3)
@click.option("--only", multiple=True, type=click.Choice(list(WORK)))
def main(model, adapter, data, random_1b, scale, dtype, repeats, only):
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        model = save_random_llama(Path(folder) / "model") if random_1b else model
        if not adapter:  # a fresh one has no curvature at its A matrices
            adapter = Path(folder) / "adapter"
            finetune(model, data, out=adapter, overrides=["finetune.epochs=1"])
        bench = Bench(Source(str(model), str(adapter)), str(data), scale, dtype, repeats)
        for name in only or WORK:
            for line in WORK[name](bench):
                lines.append({"work": name, **line})
                click.echo(lines[-1], err=True)
    click.echo(pd.DataFrame(lines).to_markdown(index=False, floatfmt=".3g").replace("nan", "   "))
    click.echo(f"\nPeak: {bench.peak / 1e9:.0f} GFLOP/s, {torch.get_num_threads()} threads")


if __name__ == "__main__":
    main()
