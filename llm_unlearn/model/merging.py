"""A whole model, with any adapter merged into it, in a folder that plain transformers loads."""

import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import psutil
import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText

from llm_unlearn.errors import InputError
from llm_unlearn.model import loading
from llm_unlearn.model.adapter import adapts_embeddings, merge_obstacle
from llm_unlearn.model.embeddings import resize_vocabulary
from llm_unlearn.model.loader import ModelLoader
from llm_unlearn.model.quantization import dequantize
from llm_unlearn.model.source import PROCESSOR_FILES

CPU = torch.device("cpu")


@dataclass
class WholeModel:
    """Puts a model together on one process. It merges in float32, which keeps a small update."""

    loader: ModelLoader
    folder: Path

    def load(self) -> Any:
        """The loader's model and adapter, in float32 and not quantised."""
        return loading.load_network(self.loader.source, self._read_as, CPU, self._convert)

    def save(self, network: Any) -> None:
        """Write what `load` returned, with the loader's tokenizer."""
        loader = self.loader
        if hasattr(network, "peft_config"):
            require_mergeable(network)
            network = network.merge_and_unload()
        is_tied = _is_tied(network)  # `modules_to_save` unties them
        if loading.is_multimodal(loader.source):
            network = self._with_other_modalities(network)
        if loader.recipe.model.export_dtype == "checkpoint":
            self._convert(network, loading.load_config(loader.whole.source).dtype or torch.float32)
        network.config.tie_word_embeddings = is_tied
        network.config.get_text_config().tie_word_embeddings = is_tied
        _add_stop_tokens(network.generation_config, loader)
        network.save_pretrained(self.folder, max_shard_size="5GB")
        for home in loader.whole.source.folders:
            for path in (path for pattern in PROCESSOR_FILES for path in home.glob(pattern)):
                shutil.copyfile(path, self.folder / path.name)
        loader.encoder.tokenizer.save_pretrained(self.folder)

    @cached_property
    def _is_on_disk(self) -> bool:
        """Whether the weights lie in temporary files beside the folder, and not in memory."""
        size = 4 * loading.load_skeleton(self.loader.source).num_parameters()
        return self.loader.recipe.model.shard or size > psutil.virtual_memory().available / 2

    @property
    def _read_as(self) -> torch.dtype | None:
        return None if self._is_on_disk and not self.loader.is_quantized else torch.float32

    def _convert(self, network: Any, dtype: torch.dtype = torch.float32) -> None:
        def stored(weight: Tensor) -> Tensor:
            if not (self._is_on_disk and weight.numel()):
                return weight.to(dtype)
            # The mapping outlives the file's name, so nothing is left behind.
            with NamedTemporaryFile(dir=self.folder.parent) as file:
                weight.to(dtype).contiguous().view(-1).view(torch.uint8).numpy().tofile(file.name)
                return torch.from_file(file.name, True, weight.numel(), dtype=dtype).view_as(weight)

        for parameter in network.parameters():
            parameter.data = stored(parameter.data)
        dequantize(network, stored)

    def _with_other_modalities(self, text_model: Any) -> Any:
        """The whole multimodal model, if only its language model was loaded."""
        if text_model.config is not text_model.config.get_text_config():
            return text_model
        source = self.loader.source
        whole = loading.load_base(source, self._read_as, CPU, AutoModelForImageTextToText)
        self._convert(whole)
        resize_vocabulary(whole, text_model.config.vocab_size)
        decoder = whole.get_decoder().get_decoder()  # Llama-4's first has a head
        decoder.load_state_dict(text_model.get_decoder().state_dict())
        whole.set_output_embeddings(text_model.get_output_embeddings())
        whole.set_input_embeddings(text_model.get_input_embeddings())
        return whole


def require_mergeable(network: Any) -> None:
    if obstacle := merge_obstacle(network):
        raise InputError(f"{obstacle} cannot be merged into weights. Keep it as an adapter.")
    if adapts_embeddings(network) and _is_tied(network):
        raise InputError(
            "The adapter changes the embeddings or the output head, which share their weights, "
            "so merging one would alter the other. Keep it as an adapter."
        )


def _is_tied(network: Any) -> bool:
    return network.get_input_embeddings().weight is network.get_output_embeddings().weight


def _add_stop_tokens(generation: Any, loader: ModelLoader) -> None:
    """An adapter may end its answers with another token than its base does."""
    known = generation.eos_token_id
    known = known if isinstance(known, list) else [known]
    stops = [*known, loader.encoder.end, loader.encoder.tokenizer.eos_token_id]
    if not set(stops) <= {*known, None}:
        generation.eos_token_id = [token for token in dict.fromkeys(stops) if token is not None]
        generation._from_model_config = False  # or transformers would make it anew from config.json
