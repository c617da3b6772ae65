"""The fast forward pass gives what transformers gives for one row at a time."""

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from transformers import PreTrainedModel

from llm_unlearn.data.batches import Layout, collate, micro_batches, shard
from llm_unlearn.data.tokens import Example
from llm_unlearn.errors import NumericalError
from llm_unlearn.model import cpu_attention
from llm_unlearn.model.adapter import Adapter
from llm_unlearn.model.forward import local_batches, predict, row_nll
from llm_unlearn.model.gradients import row_gradients
from llm_unlearn.model.loading import choose_dtype, load_network, prepare
from llm_unlearn.model.source import Source
from llm_unlearn.runtime.progress import warn_once

CPU = torch.device("cpu")


# A GPU takes the rectangle for rows of any length.
ATTENTIONS = {"whole": {}, "chunks": {"QUERIES": 3}, "rectangle": {"LONGEST_ROW": 0}}


@pytest.mark.parametrize("attention", ATTENTIONS)
@pytest.mark.parametrize(("kind", "changes", "packs_up_to"), tiny.SHAPES)
def test_nll_and_gradients_equal_plain_peft(kind, changes, packs_up_to, attention, monkeypatch):
    for name, value in ATTENTIONS[attention].items():
        monkeypatch.setattr(cpu_attention, name, value)
    model, adapter = tiny.adapted(kind, **changes)
    plain, rows = tiny.plain_copy(model, kind, **changes), tiny.examples(6)
    rows += [rows[0], Example(rows[1].ids[:-1], 3)]  # neither has a slot of its own

    assert model.packs_up_to == packs_up_to
    expected = torch.stack([-tiny.plain_logp(plain, row).mean() for row in rows])
    torch.testing.assert_close(row_nll(model, rows), expected, atol=1e-5, rtol=1e-5)
    expected = torch.stack([tiny.plain_gradient(plain, row) for row in rows])
    for positions, gradients in row_gradients(model, adapter, rows):
        torch.testing.assert_close(gradients, expected[positions], atol=1e-4, rtol=1e-3)
    for _, batch in local_batches(model, rows):
        predict(model, batch).nll.sum().backward()
    torch.testing.assert_close(adapter.gradient(), expected.sum(0), atol=1e-4, rtol=1e-3)


def test_nll_is_the_same_alone_and_beside_a_long_row():
    model, _ = tiny.adapted()
    short, long = tiny.examples(1), tiny.examples(1, seed=3, longest=300)
    assert row_nll(model, short + long)[0].item() == pytest.approx(
        row_nll(model, short).item(), abs=1e-5
    )


def test_a_row_past_longropes_original_context_changes_no_other_row():
    model, _ = tiny.adapted("phi3", **tiny.LONGROPE)
    rows = [Example(tuple(range(5, 5 + length)), 2) for length in (4, 9, 13, 20)]
    alone = [
        -tiny.plain_logp(tiny.plain_copy(model, "phi3", **tiny.LONGROPE), r).mean() for r in rows
    ]
    torch.testing.assert_close(row_nll(model, rows), torch.stack(alone), atol=1e-5, rtol=1e-5)


def test_a_common_prefix_is_computed_once_and_the_head_runs_on_labels_only():
    model, _ = tiny.adapted()
    rows = [Example((1, 2, 3, 4, 5, 6), 4), Example((1, 2, 3, 7, 8), 4)]
    ((_, batch),) = local_batches(model, rows)
    assert batch.ids.tolist() == [[1, 2, 3, 4, 5, 7]]
    assert predict(model, batch).logits.shape == (3, tiny.VOCABULARY)


@pytest.mark.parametrize("layout", Layout)
def test_end_tokens_count_though_they_are_the_pad_token(layout):
    rows = [Example((1, 0, 5, 6, 0), 2), Example((1, 4, 0, 5, 6, 7, 8, 0), 3)]
    batch = collate(rows, layout, CPU)
    assert (batch.present.sum(1) + 1).tolist() == [5, 8]  # a row's last token is only a label
    assert batch.labels.tolist() == [5, 6, 0, 5, 6, 7, 8, 0]


ROWS = st.lists(
    st.lists(st.integers(1, 3), min_size=2, max_size=9).map(lambda ids: Example(tuple(ids), 1)),
    min_size=1,
    max_size=12,
)


@given(ROWS, st.sampled_from(Layout), st.integers(1, 4), st.integers(4, 40))
def test_every_row_is_batched_once_whole_and_within_budget(rows, layout, parts, budget):
    seen = []
    for part in range(parts):
        for run in micro_batches(
            rows, shard(rows, layout, part, parts), layout, budget, most_rows=5
        ):
            batch = collate([rows[at] for at in run], layout, CPU)
            unpacked = batch.ids.flatten()[batch.slots]
            for line, at in enumerate(run):
                assert tuple(unpacked[line][batch.present[line]].tolist()) == rows[at].ids[:-1]
            assert len(run) <= 5
            assert len(run) == 1 or batch.ids.numel() <= budget
            seen += run
    assert sorted(seen) == list(range(len(rows)))


def test_non_finite_weights_are_an_error():
    model, adapter = tiny.adapted()
    adapter.layers[-1].b[-1] = torch.nan
    with pytest.raises(NumericalError, match="non-finite NLL"):
        row_nll(model, tiny.examples(2))


def test_a_cpu_gets_bfloat16_only_if_it_has_the_instructions(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("the GPU decides here")
    for native, expected in ((False, torch.float32), (True, torch.bfloat16)):
        monkeypatch.setattr(torch.cpu, "get_capabilities", {"avx512_bf16": native}.copy)
        assert choose_dtype("auto") == expected


@pytest.mark.parametrize("longest", [14, 2 * cpu_attention.HALF_FROM])
def test_bfloat16_is_as_near_to_float32_as_plain_peft_in_bfloat16(longest):
    model, adapter = tiny.adapted(dtype=torch.bfloat16)
    rows = tiny.examples(4, longest=longest)
    half, full = tiny.plain_copy(model), tiny.plain_copy(model).float()
    assert (max(len(row.ids) for row in rows) > cpu_attention.HALF_FROM) == (longest > 14)
    exact, theirs = (torch.stack([tiny.plain_gradient(n, r) for r in rows]) for n in (full, half))
    ours = torch.empty_like(exact)
    for positions, gradients in row_gradients(model, adapter, rows):
        ours[positions] = gradients
    assert (ours - exact).norm() < 1.5 * (theirs - exact).norm()
    expected = torch.stack([-tiny.plain_logp(full, row).mean() for row in rows])
    torch.testing.assert_close(row_nll(model, rows), expected, atol=0.05, rtol=0)


@pytest.mark.parametrize(("kind", "changes", "packs_up_to"), tiny.SHAPES)
def test_rounding_does_not_decide_whether_a_model_is_packed(kind, changes, packs_up_to):
    touchy = tiny.network(kind, initializer_range=1.0, **changes).bfloat16()
    assert prepare(touchy).packs_up_to == packs_up_to


def test_peft_can_still_disable_and_merge_the_adapter():
    model, _ = tiny.adapted()
    rows = tiny.examples(3)
    adapted, base = row_nll(model, rows), row_nll(prepare(tiny.network()), rows)
    with model.network.disable_adapter():
        torch.testing.assert_close(row_nll(model, rows), base)
    assert (adapted - base).abs().max() > 0.01
    model.network.merge_adapter()
    torch.testing.assert_close(row_nll(model, rows), adapted, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("kind", "changes", "said"),
    [("bloom", {}, "bloom cannot run packed"), ("mistral", {"sliding_window": 6}, "window of 6")],
)
def test_falling_back_to_padding_is_logged(kind, changes, said, logged):
    warn_once.cache_clear()
    row_nll(prepare(tiny.network(kind, **changes)), tiny.examples(3))
    assert said in logged()


def test_hub_kernels_are_switched_off(world, monkeypatch):
    asked = []
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda _, use, *__: asked.append(use))
    load_network(Source(str(world.model)), torch.float32, CPU)
    assert asked == [False]


def test_a_trained_norm_stays_float32_in_a_bfloat16_model():
    config = LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["input_layernorm"])
    network = get_peft_model(tiny.network().bfloat16(), config)
    adapter, model, rows = Adapter(network), prepare(network), tiny.examples(3)
    expected = torch.stack([-tiny.plain_logp(tiny.network(), row).mean() for row in rows])
    torch.testing.assert_close(row_nll(model, rows), expected, atol=0.05, rtol=0)
    predict(model, collate(rows, Layout.SHARED, CPU)).nll.sum().backward()
    norms = [p for name, p in network.named_parameters() if "norm" in name and p.requires_grad]
    assert adapter.vector().dtype == torch.float32
    assert [bool(norm.grad.any()) for norm in norms] == [True, True]
