"""One model under a recipe's settings: its identity, its tokens, and its weights on demand."""

import gc
from collections.abc import Sequence
from functools import cached_property, partial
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
    lora_shapes,
)
from llm_unlearn.model.difference import require_same_family
from llm_unlearn.model.embeddings import stored_embeddings
from llm_unlearn.model.forward import Model, context_of
from llm_unlearn.model.full_weights import FullWeights
from llm_unlearn.model.gradients import keep_token_layers
from llm_unlearn.model.layers import Shape, dense_shape, linear_layers
from llm_unlearn.model.sharding import shard
from llm_unlearn.model.source import Source, reference_for
from llm_unlearn.model.trainable import Trainable
from llm_unlearn.recipe.settings import Recipe
from llm_unlearn.runtime import distributed
from llm_unlearn.runtime.files import digest
from llm_unlearn.store.manifest import read_manifest

CHECKPOINT_ABOVE = 2e9  # parameters
MOST_CHARACTERS_A_TOKEN = 32  # over a whole row; English has about four


class ModelLoader:
    """Loads one model under a recipe's settings. It keeps the tokenizer, but never the weights.

    Args:
        whole: If the source is a temporary split of a checkpoint, the loader of that checkpoint.
    """

    def __init__(self, recipe: Recipe, source: Source, whole: ModelLoader | None = None) -> None:
        self.recipe, self.source, self.whole = recipe, source, whole or self
        self._encoded: dict[tuple, Example] = {}
        self._is_verified = False
        # Rounding a model that was written here would take back part of its training.
        made_by = {read_manifest(folder).get("stage") for folder in source.base_folders}
        is_ours = made_by & {"finetune", "retrain", "unlearn", "export"}
        is_exact = is_ours and recipe.model.dtype == "auto"
        self.training_dtype = loading.choose_dtype(recipe.model.dtype)
        self.dtype = self.training_dtype
        if is_exact and loading.stored_dtype(source) == str(torch.float32):
            self.dtype = torch.float32
        self.shards = recipe.model.shard and distributed.has_group()
        self.trains_all = not recipe.lora.enabled
        self.has_base = bool(source.adapter or source.base)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """All that decides this model's output on a row."""
        stated = {"prompt_format": self.recipe.data.prompt_format, "template": self._template}
        stated["quantization"] = self.source.quantization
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
        if self.trains_all:
            base = self.source.base and self.reference(self.source.base).identity["model"]
            precisions = [str(self.training_dtype), self.recipe.model.export_dtype]
            return self.identity | {"fresh_adapter": None, "base": base, "all_weights": precisions}
        lora = self.recipe.lora.model_dump(exclude={"enabled"})
        fresh = None if self.source.adapter else lora | {"seed": seed}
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

    @cached_property
    def shapes(self) -> list[Shape]:
        """Those of the linear layers that are trained."""
        if self.trains_all:
            return list(map(dense_shape, linear_layers(self.skeleton).values()))
        return lora_shapes(self.skeleton)

    @cached_property
    def is_quantized(self) -> bool:
        return loading.is_quantized(self.source)

    def reference(self, name: str) -> ModelLoader:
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

    def require_comparable(self, other: ModelLoader, rows: Sequence[Row]) -> None:
        sizes = self.config.vocab_size, other.config.vocab_size
        if sizes[0] != sizes[1] or self.examples(rows) != other.examples(rows):
            raise InputError(
                "The model and its reference have different tokenizers or chat templates, "
                "so their outputs cannot be compared. Set model.tokenizer to use one for both."
            )

    def with_adapter(self, network: Any, seed: int) -> Any:
        """The source's own adapter or a fresh one, unless all weights are trained."""
        return network if self.source.adapter or self.trains_all else self._with_lora(network, seed)

    def frozen(self, merge: bool = True) -> Model:
        """The model for forward passes. With `merge`, a float32 one merges its adapter."""
        network = self._network().requires_grad_(False)
        if merge and self.dtype.itemsize >= 4 and self._can_merge(network):
            network = network.merge_and_unload()
        fuse_lora_layers(network, self.dtype)
        return self._prepared(self._placed(network))

    def trainable(self, seed: int) -> tuple[Model, Adapter]:
        """The model with what the recipe trains: an adapter, or all of its weights."""
        return self._with_all_weights() if self.trains_all else self.with_own_adapter(seed)

    def with_own_adapter(self, seed: int) -> tuple[Model, Adapter]:
        """The model with its adapter in training, or with a fresh one if it has none."""
        network = self._network()
        network = self._placed(network if self.source.adapter else self._with_lora(network, seed))
        adapter = Adapter(network)  # first, so that the trial of packing runs the fused layers
        model = self._prepared(network)
        keep_token_layers(model, adapter)
        return model, adapter

    def with_fresh_adapter(self, seed: int) -> tuple[Model, Trainable]:
        """The model with a new adapter to train, so that any two models start training alike.

        A plain LoRA adapter stays under the new one, frozen. Any other is merged in float32,
        since half precision would round part of an unlearning away, or else trains on itself.
        """
        if self.source.adapter and is_plain_lora(self.skeleton) and can_merge(self.skeleton):
            network = self._network()
        elif self._can_merge(self.skeleton):
            network = self._network(torch.float32).merge_and_unload()
        else:
            return self.with_own_adapter(seed)
        network = self._placed(self._with_lora(network, seed))
        fuse_lora_layers(network)
        weights = Trainable(network)
        return self._prepared(network), weights

    def merged(self) -> Model:
        """The model with its adapter merged into weights of its own precision, where it can be."""
        network = self._network().requires_grad_(False)
        network = network.merge_and_unload() if self._can_merge(network) else network
        return self._prepared(self._placed(network))

    def _with_all_weights(self) -> tuple[Model, Adapter]:
        """The weights are float32, whatever precision they are multiplied in."""

        def files(name: str | None) -> dict[str, torch.Tensor]:
            source = self.source.other(name or self.source.name)
            network = loading.load_network(source, None, torch.device("cpu"), verify=False)
            return {name: weight.detach() for name, weight in network.named_parameters()}

        network = self._network(torch.float32)
        base = self.source.base
        if base:
            require_same_family(self.source.name, files(None), base, files(base))
        network = self._placed(network.requires_grad_(), torch.float32, self.training_dtype)
        weights = FullWeights(network, partial(files, None), partial(files, base), self.frozen)
        model = self._prepared(network)
        model.mixed_precision, model.uses_graphs = self.training_dtype.itemsize < 4, False
        keep_token_layers(model, weights)
        return model, weights

    def _network(self, dtype: torch.dtype | None = None) -> Any:
        """On the device or, if it is yet to be sharded, mapped from its files."""
        gc.collect()  # an earlier step's model may be held only by cycles among its layers
        device = torch.device("cpu") if self.shards else distributed.device()
        dtype = None if self.shards else dtype or self.dtype
        network = loading.load_network(self.source, dtype, device, verify=not self._is_verified)
        self._is_verified = True
        return network

    def _placed(self, network: Any, *dtypes: torch.dtype) -> Any:
        if self.shards:
            shard(network, *dtypes or (self.dtype, self.dtype))
        return network

    def _with_lora(self, network: Any, seed: int) -> Any:
        lora = self.recipe.lora
        return add_lora(network, lora.rank, lora.alpha, lora.targets, seed)

    def _can_merge(self, network: Any) -> bool:
        """Merging would make a sharded or quantised model whole."""
        is_whole = not (self.shards or self.is_quantized)
        return bool(self.source.adapter) and is_whole and can_merge(network)

    @cached_property
    def recomputes(self) -> bool:
        """Whether gradient checkpointing is on."""
        if (stated := self.recipe.model.gradient_checkpointing) is not None:
            return stated
        return loading.load_skeleton(self.source).num_parameters() > CHECKPOINT_ABOVE

    def _prepared(self, network: Any) -> Model:
        settings = self.recipe.model
        model = loading.prepare(network, settings.batch_tokens, self.recomputes)
        model.uses_graphs = settings.cuda_graphs and model.device.type == "cuda" and not self.shards
        return model
