"""The phases of `retrain`, the exact method: start the adapter afresh, and train it again."""

from dataclasses import replace
from typing import Any, NamedTuple

from llm_unlearn.data.tables import read_table
from llm_unlearn.model.loader import ModelLoader
from llm_unlearn.model.source import locate
from llm_unlearn.recipe.settings import FinetuneSettings
from llm_unlearn.store.ledger import Ledger
from llm_unlearn.store.manifest import read_manifest
from llm_unlearn.training.phases import HISTORY_FILE, Edit, Figures, Phase, finetuning
from llm_unlearn.unlearning.config import MethodConfig
from llm_unlearn.unlearning.inputs import MethodInputs

TRAINING_KEYS = ["epochs", "lr", "batch_size"]


def retrain(_config: MethodConfig, inputs: MethodInputs) -> list[Phase]:
    assert inputs.training

    def reset() -> Figures:
        inputs.adapter.reset(inputs.seed)
        return {}

    training = finetuning(inputs.retain, **inputs.training, seed=inputs.seed)
    return [Edit(reset), replace(training, terms=[replace(training.terms[0], name="retain")])]


class Origin(NamedTuple):
    """How an adapter was trained from scratch, as far as that is known.

    Attributes:
        settings: The `TRAINING_KEYS`, and any other `finetune` settings.
        rows: The least number of rows that it has learned and not been made to forget.
    """

    settings: dict[str, Any] | None = None
    rows: int | None = None


def recorded_origin(loader: ModelLoader) -> Origin:
    """What `finetune`, or the latest unlearning, has left on record in the result's folder."""
    if not loader.has_base:
        return Origin()
    folder = locate(loader.source.adapter or loader.source.name)
    inputs = (manifest := read_manifest(folder)).get("inputs", {})
    if manifest.get("stage") not in ("finetune", "retrain") or not _is_from_base(inputs, loader):
        return Origin(*Ledger.read([folder]).last_request.get("origin", ()))
    settings = {key: inputs[key] for key in FinetuneSettings.model_fields if key in inputs}
    if not (folder / HISTORY_FILE).is_file():
        return Origin(settings)
    batches = len(read_table(folder / HISTORY_FILE)) // settings["epochs"]
    return Origin(settings, (batches - 1) * settings["batch_size"] + 1)  # the last may be short


def _is_from_base(inputs: dict[str, Any], loader: ModelLoader) -> bool:
    """Whether the fine-tuning with these inputs started from the loader's base model alone."""
    if loader.source.base:
        return inputs["model"]["model"] == loader.reference(loader.source.base).identity["model"]
    return bool(inputs["model"]["fresh_adapter"])
