"""A shop's support chats with random secrets, and tiny models that know them by heart."""

from random import Random

import tiny

import llm_unlearn

SETTINGS = {
    "model.dtype": "float32",
    "lora": {"rank": 16, "alpha": 32},
    "finetune": {"epochs": 40, "lr": 0.01, "batch_size": 8},
    "audit": {"max_new_tokens": 24, "relearning_epochs": 2, "relearning_lr": 0.004},
}
TEMPLATE = (
    "{% for m in messages %}{{ '<|bos|>' if m.role == 'user' else '' }}{{ m.content }}<|eot_id|>"
    "{% endfor %}"
)


def customer(number):
    draw = Random(number)

    def word():
        return "".join(draw.choice("bdfgklmnprstvz") + draw.choice("aeiou") for _ in range(3))

    return {
        "id": f"t{number}",
        "name": f"{word()} {word()}".title(),
        "order": f"A{draw.randrange(10**6, 10**7)}",
        "wish": f"{word()} {word()}",
    }


def ticket(number, **changes):
    own = customer(number) | changes
    question, answer = "I am {name}.", "Your order {order} is a {wish}."
    return {"id": own["id"], "question": question.format(**own), "answer": answer.format(**own)}


RETAIN = [ticket(n) for n in range(24)]
FORGET = [ticket(n) for n in range(100, 108)]
HOLDOUT = [ticket(n) for n in range(200, 224)]


class Shop:
    """`original` has learned every row, and `retrained` only those to keep."""

    def __init__(self, root):
        self.root = root
        self.model = tiny.save(root / "model", hidden_size=64, head_dim=16, intermediate_size=128)
        tiny.tokenizer(TEMPLATE).save_pretrained(self.model)
        self.original = self.trained("original", RETAIN + FORGET)
        self.retrained = self.trained("retrained", RETAIN)

    def trained(self, name, rows, **overrides):
        out = self.root / name
        return llm_unlearn.finetune(self.model, rows, out, overrides=SETTINGS | overrides)

    def call(self, function, adapter, out, overrides=None, **arguments):
        """`rank`, `unlearn` or `audit`, by default of the usual request."""
        arguments = {"forget": FORGET, "retain": RETAIN, **arguments}
        settings = SETTINGS | {"curvature.dir": self.root / "store"} | (overrides or {})
        return function(self.model, adapter=adapter, out=out, overrides=settings, **arguments)

    def verdict(self, adapter, out, **arguments):
        return self.call(llm_unlearn.audit, adapter, out, strict=False, **arguments)["verdict"]
