"""The loop against a plain one."""

from dataclasses import replace

import pytest
import tiny
import torch

from llm_unlearn.errors import NumericalError
from llm_unlearn.model.adapter import add_lora
from llm_unlearn.recipe.settings import OutcomeSettings
from llm_unlearn.training.checkpoints import Checkpoint
from llm_unlearn.training.loop import train
from llm_unlearn.training.phases import Edit, Term, Training, finetuning
from llm_unlearn.unlearning.outcome import Outcome

FORGET, RETAIN = tiny.examples(5, seed=1), tiny.examples(7, seed=2)


def training(loaded, method, lr=0.01):
    settings = {"epochs": 2, "lr": lr, "batch_size": 2, "forget_weight": 0.7}
    return tiny.training(method, loaded, FORGET, RETAIN, **settings)


def test_npos_reference_is_the_trained_adapter_also_after_a_resume(tmp_path):
    model, adapter = tiny.adapted()
    plan = training((model, adapter), "npo")
    with adapter.restored():
        unbroken = train(model, adapter, [plan])
    assert unbroken[0]["forget_loss"] == pytest.approx(13.8629, abs=1e-3)

    with adapter.restored():  # stop inside the second epoch
        stopped = Training(plan.terms, plan.rates[:4])
        train(model, adapter, [stopped], checkpoint=Checkpoint(tmp_path / "state", 0))
    resumed = train(model, adapter, [plan], checkpoint=Checkpoint(tmp_path / "state", 0))
    assert resumed == unbroken


PLAIN = {
    "graddiff": lambda s, t, s0: -s.sum() / t.sum(),
    "npo": lambda s, t, s0: -20 * torch.sigmoid(0.1 * (s - s0)).log().mean(),
    "simnpo": lambda s, t, s0: -0.8 * torch.sigmoid(2.5 * (s / t - 1.5)).log().mean(),
}


@pytest.mark.parametrize("method", PLAIN)
def test_the_loop_equals_plain_peft_and_adamw(method):
    model, adapter = tiny.adapted(dtype=torch.float64)
    plain = add_lora(tiny.network(), 2, 4, "all-linear", seed=0).double().eval()
    plain.load_state_dict(model.network.state_dict())
    plan = training((model, adapter), method)
    train(model, adapter, [plan])

    def sums(rows):
        logps = [tiny.plain_logp(plain, row) for row in rows]
        return -torch.stack([p.sum() for p in logps]), torch.tensor([len(p) for p in logps])

    start = sums(FORGET)[0].detach()
    parameters = [p for p in plain.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=0.01, weight_decay=0)
    for forget, retain in zip(plan.terms[0].batches, plan.terms[1].batches, strict=True):
        kept, kept_tokens = sums([RETAIN[row] for row in retain])
        loss = 0.7 * PLAIN[method](*sums([FORGET[row] for row in forget]), start[forget])
        optimizer.zero_grad()
        (loss + kept.sum() / kept_tokens.sum()).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
    expected = torch.cat([p.detach().flatten() for p in parameters])
    torch.testing.assert_close(adapter.vector(), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("method", [*PLAIN, "graddiff_kl", "wga", "satimp", "undial", "ceu", "pdu"])
def test_adding_a_constant_to_the_logits_changes_no_loss(method):
    model, adapter = tiny.adapted()
    terms = training((model, adapter), method).terms
    expected = tiny.first_step(model, adapter, terms)
    model.network.get_output_embeddings().register_forward_hook(lambda *call: call[2] + 5)
    assert tiny.first_step(model, adapter, terms) == pytest.approx(expected, abs=1e-4)


def test_micro_batches_and_checkpointing_leave_the_gradient_alone():
    rows = [tiny.Example((1, *range(5, 5 + labels)), 1) for labels in (10, 100)]
    gradients = []
    for batch_tokens, recompute in ((1000, False), (1, False), (1000, True)):
        model, adapter = tiny.adapted(recompute=recompute)
        model.batch_tokens = batch_tokens
        tiny.first_step(model, adapter, [Term("train", rows, [[0, 1]])])
        gradients.append(adapter.gradient())
    short, long = (tiny.plain_gradient(model.network, row) for row in rows)
    for gradient in gradients:
        torch.testing.assert_close(gradient, (10 * short + 100 * long) / 110, atol=1e-5, rtol=1e-4)


def test_a_small_step_moves_an_adapter_on_a_bfloat16_model(tmp_path):
    model, adapter = tiny.adapted(dtype=torch.bfloat16)
    before = adapter.vector()
    plan = finetuning(FORGET, epochs=1, lr=1e-5, batch_size=5, seed=0)
    train(model, adapter, [plan], checkpoint=Checkpoint(tmp_path / "state", 0))
    assert (adapter.vector() - before).abs().median().item() == pytest.approx(1e-5, rel=0.01)
    moments = torch.load(tmp_path / "state")["optimizer"]["state"][0]
    assert adapter.vector().dtype == moments["exp_avg_sq"].dtype == torch.float32


def test_a_non_finite_loss_is_an_error():
    model, adapter = tiny.adapted()
    with pytest.raises(NumericalError, match="diverged at step 1"):
        train(model, adapter, [training((model, adapter), "graddiff", lr=1e30)])


@pytest.mark.parametrize(
    ("forget", "retain", "fault"),
    [(2.5, 0.5, ""), (0.2, 0.1, "FORGOT"), (20, 0.5, "DIVERGED"), (20, 5, "COLLAPSED")],
)
def test_outcomes(forget, retain, fault):
    found = Outcome(0.1, forget, 0.1, retain, vocabulary=50_000).judged(OutcomeSettings()).fault
    assert (found or "").split(" ")[0].rstrip(":") == fault


def test_phases_share_one_optimizer_and_resume_in_the_middle(tmp_path):
    """Two halves of a training, with an edit that does nothing between them, equal the whole."""
    model, adapter = tiny.adapted()
    whole, edits = finetuning(FORGET, epochs=2, lr=0.01, batch_size=2, seed=0), []
    (term,) = whole.terms
    first, second = (
        Training([replace(term, batches=term.batches[part])], whole.rates[part])
        for part in (slice(3), slice(3, None))
    )
    phases = [first, Edit(lambda: edits.append(1) or {"edited": 1}), second]
    with adapter.restored():
        train(model, adapter, [whole])
        expected = adapter.vector()
    with adapter.restored():
        train(model, adapter, phases[:2], checkpoint=Checkpoint(tmp_path / "state", 0))
    history = train(model, adapter, phases, checkpoint=Checkpoint(tmp_path / "state", 0))
    assert [figures["phase"] for figures in history] == [0, 0, 0, 1, 2, 2, 2]
    assert edits == [1]
    assert torch.equal(adapter.vector(), expected)


def test_the_reference_model_is_the_one_from_before_an_edit():
    model, adapter = tiny.adapted()
    kl = tiny.training("graddiff_kl", (model, adapter), FORGET, RETAIN, epochs=1)
    shake = Edit(lambda: adapter.add(0.1 * torch.randn(adapter.size)) or {})
    with adapter.restored():
        assert train(model, adapter, [kl])[0]["retain_loss"] == pytest.approx(0, abs=1e-6)
    assert train(model, adapter, [shake, kl])[1]["retain_loss"] > 0.01


def test_a_phase_that_was_skipped_stays_skipped_after_a_resume(tmp_path):
    model, adapter = tiny.adapted()
    plan, answers = finetuning(FORGET, epochs=1, lr=0.01, batch_size=2, seed=0), [False, True]
    optional = replace(plan, is_needed=lambda _: answers.pop(0))
    checkpoint = Checkpoint(tmp_path / "state", 0)
    train(model, adapter, [plan, optional, plan.part(slice(1))], checkpoint=checkpoint)
    history = train(model, adapter, [plan, optional, plan], checkpoint=checkpoint)
    assert [figures["phase"] for figures in history] == [0] * plan.steps + [2] * plan.steps
