"""What one step asks of a GPU, counted on a CPU: operations, copies to the device, and waits.

    python benchmarks/step_counts.py [--by-name]

On a GPU, a step of a few short rows is bound by these and not by arithmetic. The model is narrow,
and as deep as Llama-3.2-1B. The counts are of PyTorch's operations, not of their kernels.
A CPU cannot show every transfer, so copies and waits are lower bounds.
"""

from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import pandas as pd
import speed
import torch
from peers import trainer
from stand_ins import LLAMA_1B, TINY, save_random_llama, write_rows
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import llm_unlearn
from llm_unlearn.curvature.fitting import fit_kfac
from llm_unlearn.model import cpu_attention, forward
from llm_unlearn.model.source import Source
from llm_unlearn.training.loop import train
from llm_unlearn.training.phases import finetuning
from llm_unlearn.unlearning.editor import Editor
from llm_unlearn.unlearning.inputs import MethodInputs
from llm_unlearn.unlearning.token_goals import token_goals

# These need a value from the device before the host can go on.
WAITS = {
    "_local_scalar_dense",
    "nonzero",
    "equal",
    "bincount",
    "_linalg_check_errors",
    "masked_select",
}
NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "lift_fresh"}


class Operations(TorchDispatchMode):
    """Counts the operations that are no views, and the waits among them."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if function.namespace == "aten" and not function.is_view and name not in NO_KERNEL:
            self.counts["operations", name] += 1
            by_mask = name == "index" and any(
                x is not None and x.dtype == torch.bool for x in args[1]
            )
            self.counts["waits", name] += name in WAITS or by_mask
        return function(*args, **(kwargs or {}))


class Transfers(TorchFunctionMode):
    """Counts the tensors and lists that are sent to the device, and the tensors read back whole."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        names_device = any(isinstance(x, torch.device) for x in tree_leaves((args, kwargs)))
        moves = names_device and (name == "tensor" or (name == "to" and args[0].ndim > 0))
        self.counts["copies", name] += moves or (name == "__getitem__" and type(args[1]) is list)
        self.counts["waits", name] += name in ("tolist", "cpu")
        return function(*args, **kwargs)


def counted(work):
    """The counts of a step, as the difference between `work(3)` and `work(2)` steps."""
    found = []
    for steps in (2, 2, 3):  # the first warms up
        found.append(Counter())
        with Transfers(found[-1]), Operations(found[-1]):
            work(steps)
    return found[2] - found[1]


def steps_of(bench):
    """Under each kind of step, a function that takes a number of them."""
    (model, adapter), rows = bench.loader.trainable(0), bench.examples(32)
    forget, retain = rows[:16], rows[16:]
    goals = token_goals(model, adapter, forget, retain, [], [])
    inputs = MethodInputs(model, adapter, forget, retain, None, goals=goals, curvature_rows=retain)
    editor, network = Editor.of(inputs, 0.01), bench.plain(attention="sdpa")

    def training(steps):
        return finetuning(rows[: speed.BATCH], steps, 1e-4, speed.BATCH, 0)

    return {
        "Training, 8 rows": lambda n: train(model, adapter, [training(n)]),
        "The same by `Trainer`": lambda n: trainer.train(
            network, None, training(n), "nll", "padded", 8
        ),
        "An edit, 16 rows": lambda n: [editor.edit(range(16)) for _ in range(n)],
        "A K-FAC estimate, 16 rows": lambda n: [
            fit_kfac(model, adapter, retain, 8) for _ in range(n)
        ],
    }


@click.command(help=__doc__)
@click.option("--by-name", is_flag=True, help="Also list the most frequent of each kind.")
def main(by_name):
    cpu_attention.LONGEST_ROW, forward.CHUNK["cpu"] = 0, forward.CHUNK["cuda"]  # a GPU's paths
    with TemporaryDirectory() as name:
        shape = TINY | {"num_hidden_layers": LLAMA_1B["num_hidden_layers"]}
        model = save_random_llama(Path(name) / "model", shape)
        rows = write_rows(Path(name) / "rows.jsonl", 32, words=16, seed=0)
        adapter = llm_unlearn.finetune(
            model, rows, f"{name}/adapter", overrides=["finetune.epochs=1"]
        )
        bench = speed.Bench(Source(str(model), str(adapter)), rows, 1, "bfloat16")
        table = pd.DataFrame(
            {step: pd.Series(counted(work)) for step, work in steps_of(bench).items()}
        )
    table = table.fillna(0).astype(int)
    if by_name:
        click.echo(f"{table[table.any(axis=1)].sort_index().to_string()}\n")
    click.echo(table.groupby(level=0).sum().T[["operations", "copies", "waits"]].to_markdown())


if __name__ == "__main__":
    main()
