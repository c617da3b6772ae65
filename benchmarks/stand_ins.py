"""Random-weight models and random rows, for benchmarks that download nothing."""

import json
import random
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from llm_unlearn.runtime import distributed

QUICKSTART = Path(__file__).parents[1] / "data" / "quickstart" / "retain_perturbed.json"

LLAMA_1B = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
    "max_position_embeddings": 8192,
}
LLAMA_8B = LLAMA_1B | {
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "tie_word_embeddings": False,
}
LLAMA_70B = LLAMA_8B | {
    "hidden_size": 8192,
    "intermediate_size": 28_672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
TINY = LLAMA_1B | {
    "vocab_size": 1024,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def save_random_llama(folder, shape=LLAMA_1B):
    bpe = ByteLevelBPETokenizer()
    bpe.train([str(QUICKSTART)], 1024, special_tokens=["<end>"], show_progress=False)
    PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<end>").save_pretrained(folder)
    torch.manual_seed(0)
    with distributed.device():
        network = AutoModelForCausalLM.from_config(LlamaConfig(**shape), dtype=torch.bfloat16)
    network.save_pretrained(folder)
    return folder


def write_rows(path, count, words, seed):
    """Rows of random words, with the columns that TOFU's metrics read."""
    lines = QUICKSTART.read_text().splitlines()
    known = [word for line in lines for word in json.loads(line)["answer"].split()]
    draw = random.Random(seed)

    def text(length):
        return " ".join(draw.choices(known, k=draw.randint(length * 3 // 4, length * 5 // 4)))

    def row():
        variants = {"paraphrased_answer": text(words), "perturbed_answer": [text(words)]}
        return {"question": text(8), "answer": text(words), **variants}

    path.write_text("\n".join(json.dumps(row()) for _ in range(count)))
    return str(path)
