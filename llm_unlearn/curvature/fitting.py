"""Curvature estimated from retain rows: what each kind needs from the model, and its memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from llm_unlearn.curvature.base import Curvature
from llm_unlearn.curvature.kfac import KFAC, Block, DenseBlock
from llm_unlearn.curvature.lowrank import LowRank
from llm_unlearn.curvature.sketch import Sketch, is_held_whole, probe
from llm_unlearn.curvature.spectrum import Spectrum
from llm_unlearn.data.batches import Batch, Layout
from llm_unlearn.data.tokens import Example
from llm_unlearn.model.adapter import Adapter
from llm_unlearn.model.forward import Model, local_batches
from llm_unlearn.model.gradients import input_owners, observe, row_gradients
from llm_unlearn.model.layers import DenseLayer, Layer, Shape
from llm_unlearn.runtime import distributed
from llm_unlearn.runtime.progress import progress

Factors = dict[str, Spectrum]


def fit_kfac(
    model: Model,
    adapter: Adapter,
    examples: Sequence[Example],
    rank: int,
    output_rank: int | None = None,
) -> Factors:
    """Inputs averaged over all tokens, output gradients over the scored ones.

    G ⊗ X is then the empirical Fisher matrix of the NLL a token. Prompt positions count in both
    factors, since gradient flows through them. Each process runs every row, for its own layers.
    """
    like, layers = adapter.like, distributed.own_part(adapter.layers)
    owners = input_owners(model, adapter)
    readers = {owners[layer.name]: layer.name for layer in layers}  # one for each input
    omega = cache(partial(probe, like=like.new_empty(0, dtype=model.dtype)))
    ranks = _ranks(rank, output_rank)
    sketches = {
        name: Sketch(size, omega(size, ranks[name.rpartition(".")[2]]), like)
        for name, size in _sizes(layers, owners).items()
    }

    def add(batch: Batch, layer: Layer, x: Tensor, g: Tensor) -> None:
        if readers[owner := owners[layer.name]] == layer.name:
            real = x[batch.present.flatten()] if batch.layout is Layout.PADDED else x
            sketches[f"{owner}.inputs"].add(real)
        sketches[f"{layer.name}.outputs"].add(g)

    for _, batch in local_batches(model, examples, "curvature", share=False, every_row=True):
        observe(model, layers, batch, lambda p: -p.logp.sum(), partial(add, batch))
    counts = {
        "inputs": sum(len(example.ids) - 1 for example in examples),
        "outputs": sum(len(example.labels) for example in examples),
    }
    factors = {}
    with progress("eigenpairs", len(sketches), "factor") as bar:
        for name in list(sketches):
            factors[name] = sketches.pop(name).spectrum(counts[name.rpartition(".")[2]], name)
            bar.update()
    return factors


def _ranks(rank: int, output_rank: int | None) -> dict[str, int]:
    """G's eigenvalues fall off more slowly than X's, so leverage needs more of them."""
    return {"inputs": rank, "outputs": output_rank or 2 * rank}


def _sizes(layers: Sequence[Layer], owners: dict[str, str]) -> dict[str, int]:
    sizes = {}
    for layer in layers:
        sizes[f"{owners[layer.name]}.inputs"] = layer.shape.inputs
        sizes[f"{layer.name}.outputs"] = layer.shape.outputs
    return sizes


def bind_kfac(model: Model, adapter: Adapter, factors: Factors) -> KFAC:
    own = distributed.own_part(adapter.layers)
    owners = input_owners(model, adapter)

    factor = cache(lambda name: factors[name].to(model.device))

    def block(layer: Layer) -> Block | DenseBlock:
        pair = factor(f"{owners[layer.name]}.inputs"), factor(f"{layer.name}.outputs")
        if isinstance(layer, DenseLayer):
            return DenseBlock(*pair, layer)
        return Block(*pair, layer.a.clone(), layer.b.clone(), layer.scale, *layer.spans)

    if distributed.world_size() == 1:
        return KFAC(list(map(block, own)))
    # The first process answers for the weights that are in no layer.
    others = torch.full([adapter.size], distributed.rank() > 0, device=model.device)
    for layer in adapter.layers:
        for span in layer.spans:
            others[span] = all(layer is not mine for mine in own)
    return KFAC(list(map(block, own)), others)


def kfac_numbers(shapes: Sequence[Shape], rank: int, output_rank: int | None = None) -> int:
    """An upper bound, as if no layers shared an input. Each size has one Ω."""
    ranks = _ranks(rank, output_rank).items()
    sizes = [(getattr(shape, side), most) for shape in shapes for side, most in ranks]
    return sum(_sketch_numbers(*pair) for pair in [*sizes, *set(sizes)])


def _sketch_numbers(size: int, rank: int) -> int:
    return size**2 if is_held_whole(size, rank) else (size + rank) * rank


def lowrank_numbers(shapes: Sequence[Shape], rank: int) -> int:
    """Ω, and the sketch that becomes the basis."""
    size = sum(shape.weights for shape in shapes)
    return 2 * _sketch_numbers(size, rank)


def fit_lowrank(model: Model, adapter: Adapter, examples: Sequence[Example], rank: int) -> Factors:
    size = adapter.size
    sketch = Sketch(size, probe(size, rank, adapter.like), adapter.like)
    for _, gradients in row_gradients(model, adapter, examples, "curvature"):
        sketch.add(gradients)
    for part in sketch.sums:
        distributed.all_reduce(part)
    spectrum = sketch.spectrum(len(examples), "the adapter")
    return {} if distributed.rank() else {"fisher": spectrum}


def bind_lowrank(model: Model, _adapter: Adapter, factors: Factors) -> LowRank:
    return LowRank(factors["fisher"].to(model.device))


@dataclass(frozen=True)
class Kind:
    """A way to approximate the curvature.

    Attributes:
        rank: The default number of eigenpairs a factor.
        fit: The factors that this process stores.
        bind: The curvature over an adapter's weights, from stored factors.
        numbers: How many numbers `fit` holds at its peak, on one process.
        is_dealt_out: Whether more processes hold fewer each.
    """

    rank: int
    fit: Callable[[Model, Adapter, Sequence[Example], int], Factors]
    bind: Callable[[Model, Adapter, Factors], Curvature]
    numbers: Callable[[Sequence[Shape], int], int]
    is_dealt_out: bool = True


KINDS = {
    "kfac": Kind(256, fit_kfac, bind_kfac, kfac_numbers),
    # Natural steps rest on the input factors, whose small eigenvalues matter most to them.
    "inputs": Kind(
        1536, partial(fit_kfac, output_rank=64), bind_kfac, partial(kfac_numbers, output_rank=64)
    ),
    "lowrank": Kind(32, fit_lowrank, bind_lowrank, lowrank_numbers, is_dealt_out=False),
}
