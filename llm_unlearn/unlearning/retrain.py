"""The phases of `retrain`, the exact method: start the adapter afresh, and train it again."""

from dataclasses import replace
from typing import Any

from llm_unlearn.model.loader import ModelLoader
from llm_unlearn.model.source import locate
from llm_unlearn.store.ledger import Ledger
from llm_unlearn.store.manifest import read_manifest
from llm_unlearn.training.phases import Edit, Figures, Phase, finetuning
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


def training_settings(loader: ModelLoader) -> dict[str, Any] | None:
    """The `TRAINING_KEYS` with which `finetune` made the adapter from scratch; None if unknown."""
    if not loader.source.adapter:
        return None
    folder = locate(loader.source.adapter)
    inputs = (manifest := read_manifest(folder)).get("inputs", {})
    if manifest.get("stage") in ("finetune", "retrain") and inputs["model"]["fresh_adapter"]:
        return {key: inputs[key] for key in TRAINING_KEYS}
    return Ledger.read([folder]).last_request.get("training")
