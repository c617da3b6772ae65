"""One model under a recipe's settings: its identity, its tokens, and its weights on demand."""

import gc
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from llm_unlearn.data.encoder import Encoder
from llm_unlearn.data.readers import File
from llm_unlearn.data.rows import Row
from llm_unlearn.data.tokens import Example
from llm_unlearn.data.windows import cut, is_document, window_of
from llm_unlearn.errors import InputError, first_few
from llm_unlearn.model import loading
from llm_unlearn.model.adapter import (
    Adapter,
    add_lora,
    can_merge,
    fuse_lora_layers,
    is_plain_lora,
)
from llm_unlearn.model.embeddings import stored_embeddings
from llm_unlearn.model.forward import Model, context_of
from llm_unlearn.model.gradients import keep_token_layers
from llm_unlearn.model.source import Source, reference_for
from llm_unlearn.model.trainable import Trainable
from llm_unlearn.recipe.settings import Recipe
from llm_unlearn.runtime import distributed
from llm_unlearn.runtime.files import digest
from llm_unlearn.store.manifest import read_manifest

MOST_CHARACTERS_A_TOKEN = 32  # over a whole row; English has about four


class ModelLoader:
    """Loads one model under a recipe's settings. It keeps the tokenizer, but never the weights.

    Args:
        whole: If the source is a temporary split of a checkpoint, the loader of that checkpoint.
    """

    def __init__(self, recipe: Recipe, source: Source, whole: "ModelLoader | None" = None) -> None:
        self.recipe, self.source, self.whole = recipe, source, whole or self
        self._encoded: dict[tuple, Example] = {}
        # Rounding a model that was merged here would take back part of the unlearning.
        made_by = {read_manifest(folder).get("stage") for folder in source.base_folders}
        exact = made_by & {"unlearn", "export"} and recipe.model.dtype == "auto"
        self.dtype = loading.choose_dtype("float32" if exact else recipe.model.dtype)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """All that decides this model's output on a row."""
        stated = {"prompt_format": self.recipe.data.prompt_format, "template": self._template}
        return {
            **{name: digest(text) for name, text in stated.items() if text},
            **distributed.on_rank_zero(self.source.hashes),
            "dtype": str(self.dtype).removeprefix("torch."),
            "system_prompt": self.recipe.data.system_prompt,
        }

    @property
    def weights_hash(self) -> str:
        """One hash of the files of the model and its adapter."""
        return digest([self.identity["model"], self.identity["adapter"]])

    def training_identity(self, seed: int) -> dict[str, Any]:
        """`identity`, and all that decides the adapter that `trainable` returns."""
        fresh = None if self.source.adapter else self.recipe.lora.model_dump() | {"seed": seed}
        return self.identity | {"fresh_adapter": fresh}

    @cached_property
    def encoder(self) -> Encoder:
        tokenizer, data = loading.load_tokenizer(self.source), self.recipe.data
        return Encoder(tokenizer, data.system_prompt, data.prompt_format, self._template)

    @cached_property
    def _template(self) -> str | None:
        path = self.recipe.data.chat_template
        return path and File(Path(path)).text()

    @cached_property
    def config(self) -> Any:
        config = loading.load_config(self.source).get_text_config()
        config.vocab_size = max(stored_embeddings(self.source).values(), default=config.vocab_size)
        return config

    @cached_property
    def skeleton(self) -> Any:
        """The network with its adapter but without weights, for checks before the slow work."""
        return self.with_adapter(loading.load_skeleton(self.source), seed=0)

    def reference(self, name: str) -> "ModelLoader":
        """The loader of another model or adapter that this one is compared with."""
        return ModelLoader(self.recipe, reference_for(self.whole.source, name))

    def examples(self, rows: Sequence[Row]) -> list[Example]:
        start = self.encoder.tokenizer.bos_token_id
        examples = [
            window_of(example, row.window, start) if row.window else example
            for row, example in zip(rows, self._encode([row.whole for row in rows]), strict=True)
        ]
        self._refuse_long(
            [r for r, e in zip(rows, examples, strict=True) if len(e.ids) > self.limit]
        )
        if any(max(example.ids) >= self.config.vocab_size for example in examples):
            raise InputError("The tokenizer has tokens that the model lacks. Use the model's own.")
        return examples

    def fitted(self, rows: Sequence[Row]) -> list[Row]:
        """The rows, with long documents cut into windows. Far too long chats are refused unread."""
        most = MOST_CHARACTERS_A_TOKEN * self.limit
        self._refuse_long([r for r in rows if sum(map(len, r.turns)) > most and not is_document(r)])
        return [
            part
            for row in rows
            for part in (
                cut(row, self._encode([row])[0], self.limit, self.encoder.tokenizer)
                if is_document(row)
                else [row]
            )
        ]

    @cached_property
    def limit(self) -> int:
        """The most tokens in an example."""
        return min(filter(None, [self.recipe.data.max_length, context_of(self.config)]))

    def _encode(self, rows: Sequence[Row]) -> list[Example]:
        new = {row.text: row for row in rows if row.text not in self._encoded}
        self._encoded.update(zip(new, self.encoder.encode([*new.values()]), strict=True))
        return [self._encoded[row.text] for row in rows]

    def _refuse_long(self, rows: Sequence[Row]) -> None:
        if rows:
            fix = "Shorten them, or raise data.max_length."
            if self.limit < self.recipe.data.max_length:
                fix = "That is the model's context, so shorten them."
            ids = first_few(row.id for row in rows)
            raise InputError(f"The rows {ids} have over {self.limit} tokens. {fix}")

    def require_comparable(self, other: "ModelLoader", rows: Sequence[Row]) -> None:
        sizes = self.config.vocab_size, other.config.vocab_size
        if sizes[0] != sizes[1] or self.examples(rows) != other.examples(rows):
            raise InputError(
                "The model and its reference have different tokenizers or chat templates, "
                "so their outputs cannot be compared. Set model.tokenizer to use one for both."
            )

    def network(self, dtype: torch.dtype | None = None) -> Any:
        gc.collect()  # an earlier step's model may be held only by cycles among its layers
        return loading.load_network(self.source, dtype or self.dtype, distributed.device())

    def with_adapter(self, network: Any, seed: int) -> Any:
        """The source's own adapter, or a fresh one."""
        lora = self.recipe.lora
        if self.source.adapter:
            return network
        return add_lora(network, lora.rank, lora.alpha, lora.targets, seed)

    def frozen(self, merge: bool = True) -> Model:
        """The model for forward passes. With `merge`, a float32 one merges its adapter."""
        network = self.network()
        if not self.source.adapter:
            return self._prepared(network)
        if merge and self.dtype.itemsize >= 4 and can_merge(network):
            return self._prepared(network.merge_and_unload())
        fuse_lora_layers(network, self.dtype)
        return self._prepared(network)

    def trainable(self, seed: int) -> tuple[Model, Adapter]:
        network = self.with_adapter(self.network(), seed)
        adapter = Adapter(network)  # first, so that the trial of packing runs the fused layers
        model = self._prepared(network)
        keep_token_layers(model, adapter)
        return model, adapter

    def with_fresh_adapter(self, seed: int) -> tuple[Model, Trainable]:
        """The model with a new adapter to train, so that any two models start training alike.

        A plain LoRA adapter stays under the new one, frozen. Any other is merged in float32,
        since half precision would round part of an unlearning away.
        """
        lora = self.recipe.lora
        if not self.source.adapter or not can_merge(self.skeleton):
            return self.trainable(seed)
        if is_plain_lora(self.skeleton):
            network = self.network()
        else:
            network = self.network(torch.float32).merge_and_unload()
        network = add_lora(network, lora.rank, lora.alpha, lora.targets, seed)
        fuse_lora_layers(network)
        weights = Trainable(network)
        return self._prepared(network), weights

    def merged(self) -> Model:
        """The model with its adapter merged into weights of its own precision, where it can be."""
        network = self.network()
        mergeable = self.source.adapter and can_merge(network)
        return self._prepared(network.merge_and_unload() if mergeable else network)

    def _prepared(self, network: Any) -> Model:
        settings = self.recipe.model
        model = loading.prepare(network, settings.batch_tokens, settings.gradient_checkpointing)
        model.uses_graphs = settings.cuda_graphs and model.device.type == "cuda"
        return model
