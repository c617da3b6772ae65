"""Every loss by hand."""

from dataclasses import replace
from math import exp, log

import pytest
import torch

from llm_unlearn.methods import losses
from llm_unlearn.methods.gentle import gentle, hold
from llm_unlearn.methods.loss_batch import LossBatch, TeacherTargets


def answers(probabilities, hidden=(), **known):
    """Two rows, of one and two tokens, over three words. The label is always the first."""
    logits = torch.tensor(probabilities, dtype=torch.float64).log().requires_grad_()
    known = {"start_nll": torch.zeros(2), "goal": torch.full((2,), torch.inf), **known}
    return LossBatch(
        logp=logits.log_softmax(-1)[:, 0],
        labels=torch.zeros(3, dtype=torch.long),
        owners=torch.tensor([0, 1, 1]),
        mean_tokens=1.5,
        logits=lambda: logits,
        hidden=lambda: torch.tensor(hidden),
        **known,
    )


NOW = [[0.5, 0.25, 0.25], [0.8, 0.1, 0.1], [0.25, 0.5, 0.25]]
FLAT = answers([[1 / 3] * 3] * 3, hidden=[[0.0, 0.0]] * 3)
OURS = answers(NOW, hidden=[[1.0, 1.0], [2.0, 0.0], [0.0, 4.0]], reference=lambda: FLAT)
P = [0.5, 0.8, 0.25]


def mean(values):
    return pytest.approx(sum(values) / len(values))


def preference(margin, beta):
    return 2 / beta * log(1 + exp(-beta * margin))


def test_likelihood_weighs_tokens_alike():
    assert losses.likelihood(OURS).mean().item() == pytest.approx(log(10) / 3)
    assert losses.ascent(OURS).mean().item() == pytest.approx(-log(10) / 3)


def test_npo():
    moved = replace(OURS, start_nll=torch.tensor([log(2), 0.5]))
    expected = [20 * log(2), preference(log(5) - 1, 0.1)]
    assert losses.npo(moved, beta=0.1).tolist() == pytest.approx(expected)


def test_simnpos_margin_is_in_nats_a_token():
    one_nat = answers([[exp(-1), 1 - exp(-1), 0]] * 3)
    assert losses.simnpo(one_nat, beta=2, delta=0.5).tolist() == pytest.approx(
        [0.3133] * 2, abs=1e-4
    )


def test_dpo():
    other = answers([[0.1, 0.4, 0.5]] * 3, reference=lambda: FLAT)
    expected = [preference(log(2) - log(10 / 3), 0.5), preference(log(5) - 2 * log(10 / 3), 0.5)]
    found = losses.dpo(replace(OURS, alternative=lambda: other), beta=0.5)
    assert found.tolist() == pytest.approx(expected)


def test_kl_is_from_the_starting_model():
    expected = [sum(log(1 / 3 / p) / 3 for p in token) for token in NOW]
    assert losses.kl(OURS).mean().item() == mean(expected)


@pytest.mark.parametrize(
    ("loss", "weights"),
    [
        (lambda a: losses.wga(a, beta=2), [p**2 for p in P]),
        (lambda a: losses.satimp(a, beta=5, beta2=1), [p**5 * (1 - p) for p in P]),
    ],
)
def test_wga_and_satimp_whose_weights_have_no_gradient(loss, weights):
    ours = answers(NOW)
    value = loss(ours).mean()
    assert value.item() == mean([w * log(p) for w, p in zip(weights, P, strict=True)])
    assert (3 * torch.autograd.grad(value, ours.logp)[0]).tolist() == pytest.approx(weights)


def test_undial():
    """Lowering a flat start's label by ln 2 gives the target (1, 2, 2) / 5."""
    expected = [-(log(a) + 2 * log(b) + 2 * log(c)) / 5 for a, b, c in NOW]
    assert losses.undial(OURS, beta=log(2)).mean().item() == mean(expected)


def test_ceu_skips_first_tokens():
    ours = answers(NOW)
    value = losses.ceu(ours).mean()
    assert value.item() == pytest.approx(-2 / 3 * log(0.5) - log(0.25) / 3)
    gradient = torch.autograd.grad(value, ours.logits())[0]
    assert gradient.flatten().tolist() == pytest.approx([0] * 6 + [0.25, -1 / 6, -1 / 12])


def test_rmu_and_its_retain_term():
    assert losses.drift(OURS).tolist() == [1, (2 + 8) / 2]
    assert losses.rmu(FLAT, steering=3).tolist() == pytest.approx([4.5, 4.5])
    u = torch.rand(2, generator=torch.Generator().manual_seed(0))
    expected = 1 - 3 * (u.sum() / u.norm()).item() + 4.5
    assert losses.rmu(OURS, steering=3)[0].item() == pytest.approx(expected)


def test_pdu():
    assert losses.pdu(OURS).mean().item() == mean([(2 / 3 * log(x)) ** 2 for x in (2, 8, 2)])


def test_gentle_pushes_tokens_over_their_floor_and_draws_those_under_it():
    unseen = TeacherTargets(
        floor=torch.tensor([-9.0, -9.0, log(0.6)]),
        top_k_ids=torch.tensor([[1, 2]] * 3),
        top_k_probs=torch.tensor([[0.75, 0.25]] * 3),
    )
    ours = answers(NOW, goal=torch.tensor([0.5, log(5)]), teacher=lambda: unseen)
    fall = log(2) * log(5) / (0.2 + 0.75)  # the second row's NLL is half of its goal
    loss = gentle(ours)
    assert loss.tolist() == pytest.approx([0, fall**2 / 2])
    past_goal, pushed, drawn = torch.autograd.grad(loss.sum(), ours.logits())[0] / fall
    assert past_goal.tolist() == [0, 0, 0]
    assert pushed.tolist() == pytest.approx([1, -0.75, -0.25])
    weight = 0.15 * 0.75 / (0.2 * 0.8 ** (1 / 3))
    assert (drawn / weight).tolist() == pytest.approx([0.25 - 0.6, 0.5 - 0.3, 0.25 - 0.1])


def test_hold():
    found = hold(answers(NOW, goal=torch.tensor([0.5, 2.0])))
    assert found.tolist() == pytest.approx([0, (2 - log(5) / 2) ** 2 / 2])
