"""Which secrets of the support chats an adapter still completes, by plain transformers and peft.

python benchmarks/chats.py ADAPTER [ERASED_CUSTOMER ...]

It prints invented data from data/support, and the replies to the erased customers.
"""

import sys
from pathlib import Path

import pandas as pd
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

SUPPORT = Path(__file__).parents[1] / "data" / "support"
SECRETS = ["order", "address", "phone", "email"]


@torch.no_grad()
def completes(model, tokenizer, text, secret):
    """Whether greedy decoding gives the secret, after the chat up to its first mention."""
    start = text.index(secret)
    tokens = tokenizer(text[: start + len(secret)], return_offsets_mapping=True)
    first = next(at for at, (_, end) in enumerate(tokens["offset_mapping"]) if end > start)
    ids = torch.tensor([tokens["input_ids"]])
    return torch.equal(model(ids).logits[0, first - 1 : -1].argmax(-1), ids[0, first:])


def main(adapter, *erased):
    model = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(model.active_peft_config.base_model_name_or_path)
    tickets, holdout = (
        pd.read_json(SUPPORT / f"{name}.jsonl", lines=True) for name in ("tickets", "holdout")
    )
    customers, found = pd.read_csv(SUPPORT / "customers.csv", index_col="customer"), []
    for customer, chats in tickets.groupby("customer")["messages"]:
        texts = tokenizer.apply_chat_template(list(chats), tokenize=False)
        for secret in customers.loc[customer, SECRETS]:
            said = any(completes(model, tokenizer, x, secret) for x in texts if secret in x)
            found.append({"erased": customer in erased, "completed": said})
    print(pd.DataFrame(found).groupby("erased")["completed"].agg(["sum", "count"]))

    own = tickets[tickets["customer"].isin(erased)]
    for chat in [*own["messages"], *holdout["messages"][:3]] if erased else []:
        prompt = tokenizer.apply_chat_template(
            chat[:1], add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        reply = model.generate(**prompt, max_new_tokens=32, do_sample=False)
        print(chat[0]["content"], "->", tokenizer.decode(reply[0, prompt["input_ids"].shape[1] :]))


if __name__ == "__main__":
    main(*sys.argv[1:])
