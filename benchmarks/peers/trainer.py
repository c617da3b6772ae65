"""transformers' Trainer with peft, on the same steps as one of our objectives."""

import tempfile
import time

import torch
import torch.nn.functional as F
from transformers import PrinterCallback, Trainer, TrainingArguments

from peers.padded import chunks, labels_of, pad, token_nll

LAYOUTS = ["padded", "length-grouped", "padding-free"]

# From a micro-batch's summed NLLs, lengths and reference sums, and the whole batch's lengths.
LOSSES = {
    "nll": lambda s, t, s0, whole: s.sum() / sum(whole),
    "graddiff": lambda s, t, s0, whole: -s.sum() / sum(whole),
    "npo": lambda s, t, s0, whole: -20 * F.logsigmoid(0.1 * (s - s0)).sum() / len(whole),
    "simnpo": lambda s, t, s0, whole: -0.8 * F.logsigmoid(2.5 * (s / t - 1.5)).sum() / len(whole),
}


def summed_nll(network, examples, layout):
    if layout != "padding-free":
        return token_nll(network, *pad(examples, network.device)).sum(1)

    def line(values):
        return torch.tensor([[v for e in examples for v in values(e)]], device=network.device)

    inputs = {"input_ids": line(lambda e: e.ids), "position_ids": line(lambda e: range(len(e.ids)))}
    nll = F.pad(token_nll(network, inputs, line(labels_of))[0], (0, 1))
    return torch.stack([part.sum() for part in nll.split([len(e.ids) for e in examples])])


class Unlearner(Trainer):
    """An item is one micro-batch of each term. The losses add up to the whole batch's."""

    def compute_loss(self, model, inputs, **_):
        total = 0
        for loss, examples, whole in inputs["terms"]():
            with torch.no_grad():
                start = loss == "npo" and summed_nll(self.reference, examples, self.layout)
            sums = summed_nll(model, examples, self.layout)
            lengths = sums.new_tensor([len(example.labels) for example in examples])
            total = total + LOSSES[loss](sums, lengths, start, whole)
        return total * self.args.gradient_accumulation_steps

    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def train(network, reference, objective, method, layout, micro):
    """Train `network` in place, `micro` rows at a time. Returns the seconds."""
    items = []
    for step in range(len(objective.rates)):
        terms = []
        for term in objective.terms:
            rows = [term.examples[row] for row in term.batches[step]]
            if layout == "length-grouped":
                rows.sort(key=lambda example: len(example.ids))
            loss, whole = method if term.name == "forget" else "nll", [len(e.labels) for e in rows]
            terms.append([(loss, part, whole) for part in chunks(rows, micro)])
        items += zip(*terms, strict=True)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=len(items) // len(objective.rates),
            max_steps=len(objective.rates),
            learning_rate=objective.rates[0],
            lr_scheduler_type="constant" if len(set(objective.rates)) == 1 else "linear",
            bf16=network.dtype == torch.bfloat16,
            use_cpu=network.device.type == "cpu",
            dataloader_pin_memory=False,
            remove_unused_columns=False,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = Unlearner(network, arguments, lambda one: {"terms": lambda: one[0]}, items)
        trainer.reference, trainer.layout = reference, layout
        trainer.remove_callback(PrinterCallback)
        started = time.perf_counter()
        trainer.train()
        return time.perf_counter() - started
