"""Real models and tokenizers, small enough to train in a second."""

import json
import sys
from functools import cache
from itertools import starmap
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from llm_unlearn.data.rows import Message, Row
from llm_unlearn.data.tokens import Example
from llm_unlearn.model.adapter import Adapter, add_lora
from llm_unlearn.model.forward import row_nll
from llm_unlearn.model.loading import prepare
from llm_unlearn.recipe.settings import UnlearnSettings
from llm_unlearn.training.gradient import backward
from llm_unlearn.unlearning.inputs import MethodInputs
from llm_unlearn.unlearning.methods import configure

ROOT = Path(__file__).parents[1]
QUICKSTART = ROOT / "data" / "quickstart"
VOCABULARY = 640

LONGROPE = {
    "max_position_embeddings": 64,
    "original_max_position_embeddings": 11,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 100.0,
        "short_factor": [1.0] * 4,
        "long_factor": [8.0] * 4,
    },
}

# Latent attention, whose values are narrower than its keys.
LATENT = {"num_key_value_heads": 4, "head_dim": 4, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8}
LATENT |= {"v_head_dim": 6, "q_lora_rank": 8, "kv_lora_rank": 8, "first_k_dense_replace": 2}

# Each kind of model, its settings, and the longest row that it can pack.
SHAPES = [
    ("llama", {}, sys.maxsize),
    ("qwen2", {}, sys.maxsize),
    ("mistral", {"sliding_window": 64}, 64),
    ("mistral", {"sliding_window": 6}, 6),
    ("gemma", {}, sys.maxsize),
    ("gemma2", {"sliding_window": 64}, 0),
    ("gemma3_text", {"sliding_window": 6}, 6),
    ("deepseek_v3", LATENT, sys.maxsize),
    ("gpt2", {}, sys.maxsize),
    ("bloom", {}, 0),
    ("lfm2", {"layer_types": ["conv", "full_attention"]}, 0),
]

LLAMA3_TEMPLATE = (
    "{{ bos_token }}{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
    "<|start_header_id|>system<|end_header_id|>\n\n"
    "Today Date: {{ strftime_now('%d %b %Y') }}\n\n{{ system }}<|eot_id|>"
    "{% for m in messages if m.role != 'system' %}"
    "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content | trim }}<|eot_id|>"
    "{% endfor %}{% if add_generation_prompt %}"
    "<|start_header_id|>assistant<|end_header_id|>{{ '\n\n' }}{% endif %}"
)


def records(split):
    return [json.loads(line) for line in (QUICKSTART / f"{split}.json").read_text().splitlines()]


def row(question, answer, *history):
    """An exchange after some (role, content) turns. Without a question, a document."""
    turns = [*history, ("user", question), ("assistant", answer)]
    return Row("0", tuple(starmap(Message.of, turns if question else [("completion", answer)])))


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@cache
def _bpe():
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|eot_id|>", "<|bos|>", "<|start_header_id|>", "<|end_header_id|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    rows = records("retain_perturbed") + records("forget_perturbed")
    roles = ["system\n\nuser\n\nassistant\n\nToday Date: 10 Apr 2025"] * 50
    bpe.train_from_iterator([f"{r['question']} {r['answer']}" for r in rows] + roles, trainer)
    return bpe.to_str()


def tokenizer(template=LLAMA3_TEMPLATE):
    """Its pad token is its end token, as in OpenUnlearning."""
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_bpe()),
        bos_token="<|bos|>",
        eos_token="<|eot_id|>",
        pad_token="<|eot_id|>",
        chat_template=template,
    )


def network(kind="llama", seed=0, **changes):
    shape = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "initializer_range": 0.2,
        "bos_token_id": 1,
        "eos_token_id": 0,
        "pad_token_id": 0,
    }
    if kind not in ("gpt2", "bloom"):
        shape |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **shape | changes)).eval()


def save(folder, kind="llama", seed=0, **changes):
    network(kind, seed, **changes).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def adapted(kind="llama", dtype=torch.float32, fresh=False, rank=2, recompute=False, **changes):
    """A model with an adapter whose B is random, as after training, unless it is `fresh`."""
    peft_model = add_lora(network(kind, **changes).to(dtype), rank, 2 * rank, "all-linear", seed=0)
    adapter = Adapter(peft_model.double() if dtype == torch.float64 else peft_model)
    for layer in [] if fresh else adapter.layers:
        layer.b.normal_(std=0.05)
    return prepare(peft_model, recompute=recompute), adapter


def plain_copy(model, kind="llama", **changes):
    """The weights of an `adapted` model in plain peft, with none of the shortcuts."""
    plain = add_lora(network(kind, **changes), 2, 4, "all-linear", seed=0)
    plain.to(model.network.dtype).load_state_dict(model.network.state_dict())
    return plain.eval()


def examples(count, seed=0, longest=14):
    """Random rows of unequal length that share their first three tokens."""
    generator = torch.Generator().manual_seed(seed)

    def one():
        length = int(torch.randint(4, longest - 2, (), generator=generator))
        ids = (1, 7, 9, *torch.randint(4, VOCABULARY, (length,), generator=generator).tolist())
        return Example(ids, start=int(torch.randint(3, len(ids) - 1, (), generator=generator)))

    return [one() for _ in range(count)]


def plain_logp(model, example):
    """The labels' log-probabilities by transformers alone: one row, no packing, every logit."""
    ids = torch.tensor([example.ids], device=model.device)
    logp = model(input_ids=ids).logits[0, :-1].double().log_softmax(-1)
    return logp.gather(1, ids[0, 1:, None])[torch.tensor(example.scored) - 1, 0]


def plain_gradient(model, example):
    """The gradient of a row's mean NLL by autograd, flat."""
    parameters = [p for p in model.parameters() if p.requires_grad]
    parts = torch.autograd.grad(-plain_logp(model, example).mean(), parameters)
    return torch.cat([part.flatten() for part in parts])


def training(method, loaded, forget, retain, inputs=None, **settings):
    """A loss-based method's one phase. `inputs` has more fields of its `MethodInputs`."""
    given = {"forget_nll": row_nll(loaded[0], forget), **(inputs or {})}
    config = configure(method, UnlearnSettings(**settings))
    (phase,) = config.phases(MethodInputs(*loaded, forget, retain, **given))
    return phase


def first_step(model, adapter, terms, reference=None, layer=None):
    """Leaves the gradient of the terms' first batches in the adapter, and returns the figures."""
    return backward(model, adapter, terms, [], lambda: reference or model, layer)
