"""TRL's SFTTrainer with packing, on the rows of one of our fine-tunings."""

import tempfile
import time

import torch
from datasets import Dataset
from transformers import PrinterCallback
from trl import SFTConfig, SFTTrainer

from peers.padded import labels_of


def train(network, tokenizer, examples, rate, rows_a_step, packs_a_step):
    """One epoch, in steps of about `rows_a_step` rows. Returns the seconds and the mean loss.

    Packing decides which rows share a step, so the weights cannot be compared with ours.
    """
    rows = [{"input_ids": list(e.ids), "labels": labels_of(e)} for e in examples]
    lengths = [len(example.ids) for example in examples]
    pack = 1.1 * rows_a_step / packs_a_step * sum(lengths) / len(lengths)
    with tempfile.TemporaryDirectory() as folder:
        settings = SFTConfig(
            folder,
            packing=True,
            max_length=max(int(pack), *lengths),
            per_device_train_batch_size=1,
            gradient_accumulation_steps=packs_a_step,
            num_train_epochs=1,
            learning_rate=rate,
            activation_checkpointing=False,
            bf16=network.dtype == torch.bfloat16,
            use_cpu=network.device.type == "cpu",
            dataloader_pin_memory=False,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        data = Dataset.from_list(rows)
        trainer = SFTTrainer(network, settings, train_dataset=data, processing_class=tokenizer)
        trainer.remove_callback(PrinterCallback)
        started = time.perf_counter()
        loss = trainer.train().training_loss
        return time.perf_counter() - started, loss
