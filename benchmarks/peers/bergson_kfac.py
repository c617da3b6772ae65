"""bergson's dense K-FAC scores: the steps of its `hessian_pipeline`, on a loaded network."""

import tempfile
from dataclasses import replace

import torch
from bergson import CollectorComputer, IndexConfig, InMemoryCollector, Scorer
from bergson.config import HessianConfig, InversionConfig
from bergson.data import allocate_batches
from bergson.hessians.hessian_approximations import fit_factored_hessians
from bergson.hessians.preconditioner import FactoredPreconditioner
from bergson.score.score_writer import InMemorySequenceScoreWriter
from bergson.utils.peft import detect_peft_modules
from datasets import Dataset

from peers.padded import labels_of


def batched(examples, batch_size):
    """bergson's own batches, which put rows of like length together."""
    data = Dataset.from_list([{"input_ids": list(e.ids), "labels": labels_of(e)} for e in examples])
    lengths = [len(e.ids) for e in examples]
    return {"data": data, "batches": allocate_batches(lengths, batch_size * max(lengths))}


def leverage(network, curvature_rows, forget, retain, batch_size):
    """The retain rows' scores, up to a common factor."""
    halves, device = detect_peft_modules(network), network.device
    # The hooks need only the activations' gradients, but bergson wants one trainable weight. Its
    # loader picks the embeddings, which is slow where the head is tied to them.
    network.requires_grad_(False).enable_input_require_grads()
    network.base_model.get_submodule(min(halves)).requires_grad_(True)
    network.config.use_cache = False

    def collect(examples, config, scorer=None):
        rows = batched(examples, batch_size)
        collector = InMemoryCollector(
            model=network.base_model,
            data=rows["data"],
            cfg=config,
            target_modules=halves,
            scorer=scorer,
        )
        computer = CollectorComputer(network, **rows, collector=collector, cfg=config)
        computer.run_with_collector_hooks()
        return collector

    with tempfile.TemporaryDirectory() as folder:
        summed = IndexConfig(f"{folder}/run", projection_dim=0, loss_reduction="sum")
        mean, path = replace(summed, loss_reduction="mean"), summed.partial_run_path
        path.mkdir()
        fit_factored_hessians(
            network,
            **batched(curvature_rows, batch_size),
            index_cfg=summed,
            hessian_cfg=HessianConfig("kfac", use_dataset_labels=True),
            target_modules=halves,
            attention_cfgs={},
            path=str(path),
            do_eigendecomposition=True,
        )
        damped = InversionConfig(damping_factor=0.1)  # of each module's mean eigenvalue
        inverse = FactoredPreconditioner.from_path(path, inversion_cfg=damped, device=device)
        queries = inverse.apply(collect(forget, mean).gradients)
        writer = InMemorySequenceScoreWriter(len(retain), len(forget))
        scorer = Scorer(queries, list(queries), writer, device, torch.float32)
        return collect(retain, mean, scorer).scores.norm(dim=1)
