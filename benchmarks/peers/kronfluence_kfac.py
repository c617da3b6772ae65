"""kronfluence's dense K-FAC scores."""

import tempfile

import torch
from kronfluence import Analyzer, FactorArguments, ScoreArguments, Task, prepare_model
from kronfluence.utils.dataset import DataLoaderKwargs

from peers.padded import pad, token_nll


class SummedNLL(Task):
    def __init__(self, network):
        names = (name for name, _ in network.named_modules())
        self.halves = [name for name in names if name.endswith(("A.default", "B.default"))]

    def compute_train_loss(self, batch, model, sample=False):
        inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
        return token_nll(model, inputs, batch["labels"]).sum()

    def compute_measurement(self, batch, model):
        return self.compute_train_loss(batch, model)

    def get_influence_tracked_modules(self):
        return self.halves

    def get_attention_mask(self, batch):
        return batch["attention_mask"]


def leverage(network, curvature_rows, forget, retain, batch_size):
    """The retain rows' scores, up to a common factor."""

    def collate(examples):
        inputs, labels = pad(examples, "cpu")
        return inputs | {"labels": labels}

    task, on_cpu = SummedNLL(network), network.device.type == "cpu"
    with tempfile.TemporaryDirectory() as folder:
        peer = Analyzer(
            "peer", prepare_model(network, task), task, on_cpu, output_dir=folder, disable_tqdm=True
        )
        peer.set_dataloader_kwargs(DataLoaderKwargs(collate_fn=collate))
        kfac = FactorArguments(strategy="kfac", use_empirical_fisher=True)
        peer.fit_all_factors("f", curvature_rows, batch_size, factor_args=kfac)
        peer.compute_pairwise_scores(
            "s",
            "f",
            forget,
            retain,
            per_device_query_batch_size=batch_size,
            per_device_train_batch_size=batch_size,
            score_args=ScoreArguments(
                damping_factor=None,  # 0.1 of each module's mean eigenvalue
                query_gradient_accumulation_steps=-(-len(forget) // batch_size),
            ),
        )
        pairs = peer.load_pairwise_scores("s")["all_modules"]
    labels = [torch.tensor([len(e.labels) for e in rows]) for rows in (forget, retain)]
    return (pairs / labels[0][:, None] / labels[1]).norm(dim=0)
