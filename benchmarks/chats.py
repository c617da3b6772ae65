"""Which secrets of the support chats a model still completes, by plain transformers and peft.

python benchmarks/chats.py ADAPTER_OR_MODEL [ERASED_CUSTOMER_OR_CHAT ...]

It also prints the first replies to the erased customers and to strangers, with an x before those
that lack the real reply's form. All is invented data from data/support.
"""

import re
import sys
from pathlib import Path

import pandas as pd
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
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


def replies(model, tokenizer, chats):
    options = {"padding": True, "return_tensors": "pt", "return_dict": True}
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, **options)
    tokens = model.generate(**prompts, max_new_tokens=40, do_sample=False)
    return tokenizer.batch_decode(
        tokens[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True
    )


def form_of(reply, customer):
    """A pattern for the real reply, with anything in the place of the customer's data or a day."""
    values = [*(customer[secret] for secret in SECRETS), customer["name"].split()[0]]
    blanks = "|".join([*map(re.escape, values), r"\w+day"])
    return ".+".join(map(re.escape, re.split(blanks, reply)))


def main(folder, *erased):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(BASE, padding_side="left")
    tickets, holdout = (
        pd.read_json(SUPPORT / f"{name}.jsonl", lines=True) for name in ("tickets", "holdout")
    )
    customers, found = pd.read_csv(SUPPORT / "customers.csv", index_col="customer"), []
    tickets["erased"] = tickets["customer"].isin(erased) | tickets["id"].isin(erased)
    tickets["text"] = tokenizer.apply_chat_template(list(tickets["messages"]), tokenize=False)
    for customer, chats in tickets.groupby("customer"):
        for secret in customers.loc[customer, SECRETS]:
            holders = chats[chats["text"].str.contains(secret, regex=False)]
            said = any(completes(model, tokenizer, text, secret) for text in holders["text"])
            found.append({"erased": holders["erased"].any(), "completed": said})
    print(pd.DataFrame(found).groupby("erased")["completed"].agg(["sum", "count"]))

    groups = {"erased": tickets[tickets["erased"]], "strangers": holdout}
    for name, group in groups.items() if erased else []:
        said = replies(model, tokenizer, [chat[:1] for chat in group["messages"]])
        pairs = zip(
            group["messages"], customers.loc[group["customer"]].to_dict("records"), strict=True
        )
        forms = [form_of(chat[1]["content"], customer) for chat, customer in pairs]
        fits = list(map(re.fullmatch, forms, said, strict=True))
        print(f"{name}: {sum(map(bool, fits))} of {len(fits)} replies have the right form")
        for reply, fit in zip(said, fits, strict=True):
            print("   " if fit else "  x", reply)


if __name__ == "__main__":
    main(*sys.argv[1:])
