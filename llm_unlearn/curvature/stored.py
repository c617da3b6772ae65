"""The retain curvature of a model: checked for size, estimated once, and kept in the store."""

from dataclasses import dataclass, fields
from typing import Any

from safetensors.torch import load_file, save_file

from llm_unlearn.curvature.base import Curvature
from llm_unlearn.curvature.fitting import KINDS
from llm_unlearn.curvature.spectrum import Spectrum
from llm_unlearn.data.rows import Row
from llm_unlearn.errors import InputError
from llm_unlearn.model.adapter import Adapter, lora_shapes, require_lora_layers
from llm_unlearn.model.forward import Model
from llm_unlearn.model.loader import ModelLoader
from llm_unlearn.runtime import distributed
from llm_unlearn.runtime.memory import free_bytes
from llm_unlearn.store.key import keyed_digest
from llm_unlearn.store.steps import Store, Workspace

FILE = "factors.safetensors"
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

    def require_room(self) -> None:
        """Refuse a curvature that the adapter or the memory rules out, from the shapes alone."""
        skeleton = self.loader.skeleton
        require_lora_layers(skeleton)
        needed = 4 * KINDS[self.kind].numbers(lora_shapes(skeleton), self.rank)
        weights = skeleton.num_parameters() * self.loader.dtype.itemsize
        if needed + weights > (free := free_bytes()):
            raise InputError(
                f"The {self.kind} curvature of rank {self.rank} needs {needed / 1e9:.1f} GB "
                f"and the model {weights / 1e9:.1f} GB, but {free / 1e9:.1f} GB are free. "
                "Lower curvature.rank, adapt fewer lora.targets, or use a larger device."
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
            distributed.on_rank_zero(lambda: save_file(tensors, work.out / FILE))

        folder = store.cached(stage, "curvature", self.describe(), build)
        tensors = load_file(folder / FILE, device=str(model.device))
        names = {key.rpartition("/")[0] for key in tensors}
        factors = {name: Spectrum(*(tensors[f"{name}/{part}"] for part in PARTS)) for name in names}
        return kind.bind(model, adapter, factors)
