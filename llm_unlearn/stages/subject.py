"""A model as a recipe runs it: its identity, its tokens, and its weights on demand."""

import gc
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from llm_unlearn.data.rows import Row
from llm_unlearn.data.tokens import Encoder, Example, Text
from llm_unlearn.errors import InputError, some
from llm_unlearn.model import loading
from llm_unlearn.model.adapter import Adapter, adapts_embeddings, add_lora
from llm_unlearn.model.forward import Model, context_of
from llm_unlearn.model.source import Source
from llm_unlearn.recipe.settings import Recipe
from llm_unlearn.runtime import processes
from llm_unlearn.stages.steps import read_manifest


class Subject:
    """A model as a recipe runs it. Nothing heavy is loaded until it is needed."""

    def __init__(self, recipe: Recipe, source: Source) -> None:
        self.recipe, self.source = recipe, source
        self._encoded: dict[Text, Example] = {}
        # Rounding a model that was merged here would take back part of the unlearning.
        made_by = {read_manifest(folder).get("stage") for folder in source.base_folders}
        exact = made_by & {"unlearn", "export"} and recipe.model.dtype == "auto"
        self.dtype = loading.choose_dtype("float32" if exact else recipe.model.dtype)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """All that decides this model's output on a row."""
        return {
            **processes.on_main(self.source.hashes),
            "dtype": str(self.dtype).removeprefix("torch."),
            "system_prompt": self.recipe.data.system_prompt,
        }

    def training_identity(self, seed: int) -> dict[str, Any]:
        """The same, with all that decides the adapter that `trainable` gives."""
        fresh = None if self.source.adapter else self.recipe.lora.model_dump() | {"seed": seed}
        return self.identity | {"fresh_adapter": fresh}

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(loading.load_tokenizer(self.source), self.recipe.data.system_prompt)

    @cached_property
    def config(self) -> Any:
        return loading.load_config(self.source).get_text_config()

    def examples(self, rows: Sequence[Row]) -> list[Example]:
        new = [row.text for row in rows if row.text not in self._encoded]
        self._encoded.update(zip(new, self.encoder.encode(new), strict=True))
        examples = [self._encoded[row.text] for row in rows]
        config = self.config
        limit, fix = self.recipe.data.max_length, "Shorten them, or raise data.max_length."
        if (context := context_of(config) or limit) < limit:
            limit, fix = context, "That is the model's context, so shorten them."
        if long := [r.id for r, e in zip(rows, examples, strict=True) if len(e.ids) > limit]:
            raise InputError(f"The rows {some(long)} have over {limit} tokens. {fix}")
        if any(max(example.ids) >= config.vocab_size for example in examples):
            raise InputError("The tokenizer has tokens that the model lacks. Use the model's own.")
        return examples

    def require_comparable(self, other: "Subject", rows: Sequence[Row]) -> None:
        sizes = self.config.vocab_size, other.config.vocab_size
        if sizes[0] != sizes[1] or self.examples(rows) != other.examples(rows):
            raise InputError(
                "The model and its reference have different tokenizers or chat templates, "
                "so their outputs cannot be compared. Set model.tokenizer to use one for both."
            )

    def network(self, dtype: torch.dtype | None = None) -> Any:
        gc.collect()  # an earlier step's model may be held only by cycles among its layers
        return loading.load_network(self.source, dtype or self.dtype, processes.device())

    def with_adapter(self, network: Any, seed: int) -> Any:
        """The source's own adapter, or a fresh one."""
        lora = self.recipe.lora
        if self.source.adapter:
            return network
        return add_lora(network, lora.rank, lora.alpha, lora.targets, seed)

    def frozen(self) -> Model:
        """For forward passes only. In float32 the adapter is merged, which makes it free."""
        network = self.network()
        if not self.source.adapter:
            return self._prepared(network)
        if self.dtype.itemsize >= 4 and not adapts_embeddings(network):
            return self._prepared(network.merge_and_unload())
        Adapter(network).freeze(self.dtype)
        return self._prepared(network)

    def trainable(self, seed: int) -> tuple[Model, Adapter]:
        return self._in_training(self.with_adapter(self.network(), seed))

    def with_fresh_adapter(self, seed: int) -> tuple[Model, Adapter]:
        """A new adapter on the merged weights, so that any two models start training alike.

        They are float32, since merging in half precision would round part of an unlearning away.
        """
        network = self.network(torch.float32 if self.source.adapter else None)
        lora = self.recipe.lora
        if not adapts_embeddings(network):  # which cannot be merged, and trains on instead
            merged = network.merge_and_unload() if self.source.adapter else network
            network = add_lora(merged, lora.rank, lora.alpha, lora.targets, seed)
        return self._in_training(network)

    def _in_training(self, network: Any) -> tuple[Model, Adapter]:
        """The adapter comes first, so that the trial of packing runs the layers as they stay."""
        adapter = Adapter(network)
        return self._prepared(network), adapter

    def _prepared(self, network: Any) -> Model:
        settings = self.recipe.model
        return loading.prepare(network, settings.batch_tokens, settings.gradient_checkpointing)
