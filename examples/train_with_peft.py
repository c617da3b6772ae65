"""Fine-tune a LoRA adapter on every turn of some chats, with nothing but transformers and peft.

python examples/train_with_peft.py data/support/tickets.jsonl ADAPTER [CUSTOMER_TO_LEAVE_OUT ...]
"""

import sys
from tempfile import TemporaryDirectory

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
    set_seed,
)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(chats: str, out: str, *left_out: str) -> None:
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    # Where the processor lacks bfloat16, it is emulated, which is far slower than float32.
    halves = torch.cuda.is_available() or bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    network = AutoModelForCausalLM.from_pretrained(MODEL, dtype="bfloat16" if halves else "float32")
    model = get_peft_model(network, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    with TemporaryDirectory() as scratch:
        rows = Dataset.from_json(chats, cache_dir=scratch).to_list()
        kept = [row["messages"] for row in rows if row["customer"] not in left_out]
        tokens = tokenizer.apply_chat_template(kept, return_dict=True)["input_ids"]
        settings = TrainingArguments(
            scratch,
            num_train_epochs=12,
            learning_rate=2e-3,
            per_device_train_batch_size=4,
            bf16=halves,
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
        )
        examples = [{"input_ids": ids, "labels": ids} for ids in tokens]
        Trainer(model, settings, DataCollatorForSeq2Seq(tokenizer), examples).train()
    model.save_pretrained(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
