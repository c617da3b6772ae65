"""The retain curvature of a model: checked for size, estimated once, and kept in the store."""

from dataclasses import dataclass, fields
from typing import Any

from safetensors.torch import load_file, save_file

from llm_unlearn.curvature.base import Curvature
from llm_unlearn.curvature.fitting import KINDS
from llm_unlearn.curvature.spectrum import Spectrum
from llm_unlearn.data.rows import Row
from llm_unlearn.errors import InputError
from llm_unlearn.model.adapter import Adapter, require_lora_layers
from llm_unlearn.model.forward import Model
from llm_unlearn.model.loader import ModelLoader
from llm_unlearn.model.memory_plan import Plan
from llm_unlearn.runtime import distributed
from llm_unlearn.runtime.memory import free_bytes
from llm_unlearn.store.key import keyed_digest
from llm_unlearn.store.steps import Store, Workspace

PARTS = [part.name for part in fields(Spectrum)]


@dataclass(frozen=True)
class CurvatureSpec:
    """All that decides a curvature. It depends neither on the method nor on the rows' ids.

    Attributes:
        rows: The sample of rows that it is estimated from.
        swapped: Whether it is taken after `Adapter.swap_fresh_factors`.
    """

    loader: ModelLoader
    kind: str
    rank: int
    rows: list[Row]
    swapped: bool = False

    def describe(self) -> dict[str, Any]:
        return {
            "model": self.loader.training_identity(self.loader.recipe.seed),
            "rows": keyed_digest([row.text for row in self.rows]),
            "kind": self.kind,
            "rank": self.rank,
            "swapped": self.swapped,
        }

    @property
    def is_possible(self) -> bool:
        """The curvature works on whole layers, of which sharded full weights have only parts."""
        return not (self.loader.trains_all and self.loader.shards)

    def require_room(self) -> None:
        """Refuse a curvature that the adapter or the memory rules out, from the shapes alone."""
        loader, kind = self.loader, KINDS[self.kind]
        if not self.is_possible:
            raise InputError(
                "The curvature of all weights cannot be sharded. Use erase with --base, or a "
                "method with plain steps such as npo, and rank.scores=[forecast]; or set "
                "lora.enabled=true."
            )
        if not loader.trains_all:
            require_lora_layers(loader.skeleton)
        shapes = distributed.own_part(loader.shapes) if kind.is_dealt_out else loader.shapes
        needed = 4 * max(distributed.all_gather([kind.numbers(shapes, self.rank)]))
        weights = Plan.of(loader).weights()
        if needed + weights > (free := free_bytes()):
            raise InputError(
                f"The {self.kind} curvature of rank {self.rank} needs {needed / 1e9:.1f} GB "
                f"and the model {weights / 1e9:.1f} GB, but {free / 1e9:.1f} GB are free. "
                "Lower curvature.rank, adapt fewer lora.targets, or use more processes."
            )

    def load(self, model: Model, adapter: Adapter, store: Store, stage: str) -> Curvature:
        """Read the curvature from the store, estimating it first if it is not there."""
        kind = KINDS[self.kind]

        def build(work: Workspace) -> None:
            factors = kind.fit(model, adapter, self.loader.examples(self.rows), self.rank)
            tensors = {
                f"{name}/{part}": getattr(spectrum, part).contiguous()
                for name, spectrum in factors.items()
                for part in PARTS
            }
            save_file(tensors, work.out / f"factors-{distributed.rank()}.safetensors")

        activity = f"estimating the curvature from {len(self.rows)} rows"
        folder = store.cached(stage, "curvature", activity, self.describe(), build)
        files = map(load_file, folder.glob("factors-*"))  # which are mapped, and read when used
        tensors = {name: tensor for file in files for name, tensor in file.items()}
        names = {key.rpartition("/")[0] for key in tensors}
        factors = {name: Spectrum(*(tensors[f"{name}/{part}"] for part in PARTS)) for name in names}
        return kind.bind(model, adapter, factors)
