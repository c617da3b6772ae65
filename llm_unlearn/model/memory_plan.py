"""The memory that each process needs, from a model's shapes and before any weight is read."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from llm_unlearn.errors import InputError
from llm_unlearn.model.layers import dense_shape, linear_layers
from llm_unlearn.model.loader import ModelLoader
from llm_unlearn.model.loading import BATCH_TOKENS, load_skeleton
from llm_unlearn.model.sharding import units
from llm_unlearn.runtime import distributed
from llm_unlearn.runtime.memory import free_bytes

Work = Literal["forward passes", "training", "unlearning", "ranking", "an audit"]

NF4_BYTES = 0.5625  # 4 bits, and a float32 scale for every 64 weights
# For each trained weight: itself, its gradient and AdamW's two moments, all in float32.
TRAINING_BYTES = 16
# Further float32 copies of all weights: a reference model or an edit, and a rehearsal's start.
COPIES = {"training": 0, "unlearning": 1, "ranking": 2}
ADAPTER_COPIES = 3  # an adapter is also copied to be restored, and as a flat vector
MOST_PROCESSES = 1024


@dataclass(frozen=True)
class Plan:
    """A model's sizes, in numbers, and the settings that decide its memory.

    Attributes:
        linear: The weights that quantisation shrinks.
        ends: Those outside of the decoder layers, which are mostly the embeddings and the head.
        adapter: Those of the model's adapter, or of a fresh one.
        layer_signals: What one decoder layer keeps of a token for the backward pass.
        itemsize, training_itemsize: Of the frozen model, and of the products in training.
        shards: The number of processes that the weights are spread over.
    """

    parameters: int
    linear: int
    ends: int
    adapter: int
    layers: int
    hidden: int
    layer_signals: int
    vocabulary: int
    itemsize: int
    training_itemsize: int
    batch_tokens: int
    recomputes: bool
    trains_all: bool
    is_quantized: bool
    shards: int

    @classmethod
    def of(cls, loader: ModelLoader) -> Plan:
        network, config = load_skeleton(replace(loader.source, adapter=None)), loader.config
        *blocks, total = (sum(p.numel() for p in unit.parameters()) for unit in units(network))
        shapes = list(map(dense_shape, linear_layers(network).values()))
        layers, lora = max(len(blocks), 1), loader.recipe.lora
        fresh = sum(lora.rank * (shape.inputs + shape.outputs) for shape in shapes)
        return cls(
            parameters=total,
            linear=sum(shape.weights for shape in shapes),
            ends=total - sum(blocks),
            adapter=loader.skeleton.num_parameters() - total if loader.source.adapter else fresh,
            layers=layers,
            hidden=network.get_input_embeddings().weight.shape[1],
            layer_signals=sum(shape.inputs + shape.outputs for shape in shapes) // layers,
            vocabulary=config.vocab_size,
            itemsize=loader.dtype.itemsize,
            training_itemsize=loader.training_dtype.itemsize,
            batch_tokens=loader.recipe.model.batch_tokens
            or BATCH_TOKENS[distributed.device().type],
            recomputes=loader.recomputes,
            trains_all=loader.trains_all,
            is_quantized=loader.is_quantized,
            shards=distributed.world_size() if loader.shards else 1,
        )

    def weights(self) -> float:
        """The bytes of the frozen model."""
        saved = self.linear * (self.itemsize - NF4_BYTES) * self.is_quantized
        held = self.ends + (self.parameters - self.ends) / self.shards
        return held * self.itemsize - saved + self._gathered()

    def needs(self, work: Work) -> float:
        """The bytes at the peak. Half of a micro-batch's tokens are taken to be scored."""
        trains_all = self.trains_all and work in COPIES  # an audit's attacks train an adapter
        own = replace(self, itemsize=self.training_itemsize) if trains_all else self
        logits = self.batch_tokens / 2 * self.vocabulary * own.itemsize
        if work == "forward passes":
            return self.weights() + logits
        kept = self.hidden * self.layers + self.layer_signals
        kept = kept if self.recomputes else self.layer_signals * self.layers
        passes = self.batch_tokens * kept * own.itemsize + 2 * logits
        if not trains_all:
            return self.weights() + self.adapter * (TRAINING_BYTES + 4 * ADAPTER_COPIES) + passes
        state = self.parameters * (TRAINING_BYTES + 4 * COPIES[work]) / self.shards
        gathered = own._gathered() + self.ends * own.itemsize * (self.shards > 1)
        return state + 2 * gathered + passes  # what is gathered has a gradient too

    def remedies(self) -> Iterator[tuple[str, Plan]]:
        """Settings that take less memory, in the order of how little else they change."""
        small = replace(self, recomputes=True, batch_tokens=min(self.batch_tokens, 1024))
        setting = f"model.gradient_checkpointing=true model.batch_tokens={small.batch_tokens}"
        yield setting, small
        if not self.is_quantized:
            shards = self.shards
            while (shards := 2 * shards) <= MOST_PROCESSES:
                yield f"model.shard=true, on {shards} processes", replace(self, shards=shards)
        one = replace(small, shards=1, trains_all=False, is_quantized=True)
        yield f"model.quantization=nf4 lora.enabled=true {setting}", one

    def _gathered(self) -> float:
        """The bytes of the sharded layer in use, and of the next."""
        return 2 * (self.parameters - self.ends) / self.layers * self.itemsize * (self.shards > 1)


def require_room(loader: ModelLoader, work: Work) -> None:
    """Refuse settings that exclude each other, or that cannot fit, with some that would."""
    _require_compatible(loader, work)
    plan, free = Plan.of(loader), free_bytes()
    if (needed := plan.needs(work)) <= free:
        return
    fitting: dict[Any, str] = {}
    for setting, other in plan.remedies():
        if other.needs(work) <= free:
            fitting.setdefault(setting.partition("=")[0], setting)
    fix = "Set " + "; or ".join(fitting.values()) if fitting else "Use a larger device"
    raise InputError(
        f"{work.capitalize()} would take about {needed / 1e9:.1f} GB on each process, and "
        f"{free / 1e9:.1f} GB are free. {fix}."
    )


def _require_compatible(loader: ModelLoader, work: Work) -> None:
    if loader.is_quantized and loader.recipe.model.shard:
        raise InputError(
            "A quantised model cannot be sharded. Leave out model.shard, or give the model "
            "unquantised."
        )
    trains_all = loader.trains_all and work in COPIES
    if trains_all and (loader.is_quantized or loader.source.adapter):
        raise InputError(
            "lora.enabled=false trains a model's own weights, which this one has quantised or "
            "under an adapter. Leave that setting out, or give a model such as `export` writes."
        )
