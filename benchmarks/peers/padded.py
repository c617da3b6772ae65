"""Plain transformers on padded batches, the way OpenUnlearning scores and generates."""

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from llm_unlearn.metrics.memorization import rouge


def labels_of(example):
    return [-100] * example.start + list(example.labels)


def pad(examples, device):
    def stack(lines, filler):
        return pad_sequence(list(map(torch.tensor, lines)), True, filler).to(device)

    return {
        "input_ids": stack([e.ids for e in examples], 0),
        "attention_mask": stack([[1] * len(e.ids) for e in examples], 0),
    }, stack(map(labels_of, examples), -100)


def chunks(items, size):
    return [items[at : at + size] for at in range(0, len(items), size)]


def token_nll(network, inputs, labels):
    """(lines, width − 1), zero where there is no label."""
    logits = network(**inputs, use_cache=False).logits[:, :-1].float()
    nll = F.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten(), reduction="none")
    return nll.view(len(labels), -1)


@torch.no_grad()
def row_nll(network, examples, batch_size):
    sums = [
        token_nll(network, *pad(part, network.device)).sum(1)
        for part in chunks(examples, batch_size)
    ]
    return torch.cat(sums).cpu() / torch.tensor([len(e.labels) for e in examples])


@torch.no_grad()
def hits(network, examples, batch_size):
    found = []
    for part in chunks(examples, batch_size):
        inputs, labels = pad(part, network.device)
        right = network(**inputs, use_cache=False).logits[:, :-1].argmax(-1) == labels[:, 1:]
        found += [
            r[e.start - 1 : len(e.ids) - 2].double() for r, e in zip(right, part, strict=True)
        ]
    return found


def recall(network, encoder, examples, batch_size, most):
    found = []
    for part in chunks(examples, batch_size):
        prompts = [torch.tensor(e.prompt, device=network.device) for e in part]
        ids = pad_sequence(prompts, True, encoder.end, "left")
        mask = pad_sequence(list(map(torch.ones_like, prompts)), True, 0, "left")
        stops = {"eos_token_id": encoder.end, "pad_token_id": encoder.end}
        lines = network.generate(
            input_ids=ids, attention_mask=mask, max_new_tokens=most, do_sample=False, **stops
        )
        for example, line in zip(part, lines[:, ids.shape[1] :].tolist(), strict=True):
            texts = encoder.tokenizer.decode([list(example.labels), line], skip_special_tokens=True)
            found.append(rouge(*texts)["rougeL_recall"])
    return torch.tensor(found, dtype=torch.float64)


def tofu_metrics(network, encoder, sets, batch_size, generation_size, most):
    """A pass for each metric."""
    found = {}
    for x, questions in sets.items():
        wrong = [example for many in questions.perturbed for example in many]
        passes = {"": questions.plain, "PARA_": questions.paraphrased_answer, "PERT_": wrong}
        for name, examples in passes.items():
            found[f"{x}_Q_A_{name}Prob"] = (-row_nll(network, examples, batch_size)).exp()
        found[f"{x}_Q_A_ROUGE"] = recall(network, encoder, questions.plain, generation_size, most)
    scores = {"exact_memorization": torch.mean, "extraction_strength": _extracted}
    for name, score in scores.items():
        found[name] = torch.stack(list(map(score, hits(network, sets["forget"].plain, batch_size))))
    return {name: values.mean().item() for name, values in found.items()}


def _extracted(right):
    return right.flip(0).cumprod(0).mean()
