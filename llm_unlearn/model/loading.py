"""Models and tokenizers from their files."""

import re
from collections.abc import Callable
from copy import deepcopy
from itertools import filterfalse
from typing import Any

import torch
from peft import PeftConfig, get_peft_model, set_peft_model_state_dict
from peft.utils import load_peft_weights
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)
from transformers.utils.logging import disable_progress_bar

from llm_unlearn.errors import InputError, first_few
from llm_unlearn.model import quantization
from llm_unlearn.model.base_fingerprint import matches_base
from llm_unlearn.model.embeddings import resize_vocabulary, stored_embeddings
from llm_unlearn.model.forward import Model
from llm_unlearn.model.rebasing import alters_base, doubled, rebased_weights
from llm_unlearn.model.shortcuts import (
    allow_packing,
    is_causal,
    recompute_activations,
    run_long_rows_alone,
)
from llm_unlearn.model.source import Source, as_input_error, locate, split_revision
from llm_unlearn.runtime import distributed

disable_progress_bar()  # a bar for each of the many loads of a run would bury ours

BATCH_TOKENS = {"cpu": 1280, "cuda": 4096}
FIT = "Give the model that the adapter was trained on."


def choose_dtype(name: str) -> torch.dtype:
    """`auto` is bfloat16 where all the hardware has it. Emulated, it is 100 times slower."""
    if name != "auto":
        return getattr(torch, name)
    if distributed.device().type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.bfloat16 if all(distributed.all_gather([native])) else torch.float32


def load_config(source: Source) -> Any:
    with as_input_error(f"read the configuration of {source.name}", "Give a transformers model."):
        config = AutoConfig.from_pretrained(locate(source.name), trust_remote_code=source.trusted)
    quantization.require_readable(source.name, config, source.quantization)
    return config


def stored_dtype(source: Source) -> str:
    """The precision of the base model's files, whatever it is loaded in."""
    return str(load_config(source).dtype)


def is_quantized(source: Source) -> bool:
    return bool(source.quantization or quantization.stored_method(load_config(source)))


def is_multimodal(source: Source) -> bool:
    return type(load_config(source)) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def load_skeleton(source: Source) -> Any:
    """The network's shapes without its weights, for checks that come before the slow work."""
    config, kind, sizes = load_config(source), _auto_class(source), stored_embeddings(source)
    adapter = source.adapter and _adapter_config(source.adapter)
    for size in sizes.values():
        config.get_text_config().vocab_size = size
    with (
        torch.device("meta"),
        as_input_error(f"build {source.name}", "Give a causal language model."),
    ):
        network = kind.from_config(config, trust_remote_code=source.trusted)
        if adapter:
            adapter = doubled(adapter) if alters_base(adapter) else adapter
            adapter.init_lora_weights, adapter.base_model_name_or_path = True, None
            network = get_peft_model(network, adapter)
    return network


def load_tokenizer(source: Source) -> Any:
    folder = source.tokenizer_folder()
    fix = "Save the model's tokenizer in that folder."
    with as_input_error(f"load the tokenizer in {folder}", fix):
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=source.trusted)
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise InputError(f"{folder} has no tokenizer. {fix}")
    return tokenizer


def load_network(
    source: Source,
    dtype: torch.dtype | None,
    device: torch.device,
    convert: Callable[[Any], None] = lambda _: None,
    verify: bool = True,
) -> Any:
    """The plain transformers or peft model.

    Args:
        dtype: None for the checkpoint's own. On a CPU its files are then mapped, and not copied.
        convert: Changes the base model before it gets its adapter.
        verify: Read every weight, to refuse broken ones and an adapter that was made for others.
    """
    convert(network := load_base(source, dtype, device, _auto_class(source)))
    network = _with_adapter(network, source, source.adapter) if source.adapter else network
    if not verify:
        return network
    if source.adapter:
        with as_input_error(f"read {source.adapter}", FIT):
            if not matches_base(network, stored_dtype(source), locate(source.adapter)):
                raise InputError(
                    f"{source.adapter} was made for other weights than the model's. {FIT}"
                )
    # Some attention kernels turn a NaN into 0, so it need not show in the output.
    if broken := [name for name, p in network.named_parameters() if not p.sum().isfinite()]:
        raise InputError(
            f"The weights {first_few(broken, 2)} are not finite. Give an intact checkpoint."
        )
    return network


def load_base(source: Source, dtype: torch.dtype | None, device: torch.device, kind: Any) -> Any:
    """The model without its adapter. Missing weights are an error, not random numbers."""
    options = quantization.loading_options(load_config(source), source.quantization)
    with as_input_error(f"load {source.name}", "Give a complete causal language model."):
        network, report = kind.from_pretrained(
            locate(source.name),
            dtype=dtype or "auto",
            device_map=device,
            trust_remote_code=source.trusted,
            output_loading_info=True,
            use_kernels=False,  # hub kernels are downloaded code, and some have no backward pass
            **options,
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{source.name} lacks the weights {first_few(missing)}. Save it again, whole."
        )
    shapes = {_numberless(name) for name in network.state_dict()}
    if spare := sorted(name for name in report["unexpected_keys"] if _numberless(name) in shapes):
        raise InputError(
            f"{source.name} has weights that its configuration leaves out: {first_few(spare, 2)}. "
            "Restore its config.json."
        )
    quantization.adopt_layers(network, dtype or network.dtype)
    name, _ = split_revision(source.origin or source.name)
    network.name_or_path = network.config.name_or_path = name
    return network


def _auto_class(source: Source) -> Any:
    """A multimodal model is loaded whole if its adapter was trained so, or if it must be."""
    if not is_multimodal(source):
        return AutoModelForCausalLM
    names = load_peft_weights(str(locate(source.adapter)), device="cpu") if source.adapter else ()
    is_whole = any(".language_model." in name for name in names)
    has_text_model = type(load_config(source)) in MODEL_FOR_CAUSAL_LM_MAPPING
    return AutoModelForCausalLM if has_text_model and not is_whole else AutoModelForImageTextToText


def _numberless(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _adapter_config(adapter: str) -> Any:
    with as_input_error(f"read the configuration of {adapter}", "Give a PEFT adapter's folder."):
        config = PeftConfig.from_pretrained(str(locate(adapter)))
    config.inference_mode = config.is_prompt_learning  # whose file has only the finished prompt
    return config


def _with_adapter(base: Any, source: Source, adapter: str) -> Any:
    """peft does the loading, and converts the names of older files."""
    config, sizes = _adapter_config(adapter), stored_embeddings(source)
    config.base_model_name_or_path, vocabulary = base.name_or_path, base.config.get_text_config()
    is_resized = any(size != vocabulary.vocab_size for size in sizes.values())
    with as_input_error(f"load {adapter}, which does not fit {base.name_or_path}", FIT):
        for size in set(sizes.values()):
            resize_vocabulary(base, size)
        if alters_base(config):
            pristine = load_base(source, torch.float32, torch.device("cpu"), _auto_class(source))
            resize_vocabulary(pristine, vocabulary.vocab_size)
            adapted = _peft_model(deepcopy(pristine), adapter, config)
            stored = load_peft_weights(str(locate(adapter)), device="cpu") if sizes else {}
            weights = rebased_weights(adapted, pristine, stored)
            network = get_peft_model(base, doubled(config))
            set_peft_model_state_dict(network, {name: stored[name] for name in sizes} | weights)
        else:
            network = _peft_model(base, adapter, config)
        trained = getattr(config, "modules_to_save", None) or ()
        is_frozen = any(name.split(".")[-2] not in trained for name in sizes)
        network.stores_embeddings = is_resized or is_frozen
    return network


def _peft_model(base: Any, adapter: str, config: Any) -> Any:
    network = get_peft_model(base, config)
    renamed = (
        {} if config.is_prompt_learning else getattr(base, "_checkpoint_conversion_mapping", {})
    )
    options = {"torch_device": "cpu", "key_mapping": renamed, "strict_adapter_check": "ignore"}
    report = network.load_adapter(locate(adapter), "default", is_trainable=True, **options)
    # With resized embeddings, peft saves a trained module, and a tied head's tokens, twice.
    twice = re.compile(r"\.modules_to_save\.|\.lm_head\.token_adapter\.")
    if odd := sorted([*report.missing_keys, *filterfalse(twice.search, report.unexpected_keys)]):
        raise ValueError(f"they differ at {first_few(odd, 2)}")
    if config.is_prompt_learning:
        network.prompt_encoder["default"].embedding.requires_grad_()
    return network


def prepare(network: Any, batch_tokens: int | None = None, recompute: bool = False) -> Model:
    """Make a network ready for `predict`. With `recompute`, it keeps few activations."""
    model = Model(network.eval(), batch_tokens or BATCH_TOKENS[network.device.type])
    allow_packing(model)
    run_long_rows_alone(model)
    dtypes = {weight.dtype for name, weight in network.named_parameters() if ".lora_" not in name}
    model.mixed_precision = {torch.bfloat16, torch.float32} <= dtypes
    if not (model.packs_up_to or is_causal(model)):
        raise InputError("The model looks at later tokens, as BERT does. Give a causal one.")
    if recompute:
        recompute_activations(model)
    return model
