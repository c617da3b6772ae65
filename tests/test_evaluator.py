"""The evaluator against hand arithmetic and SciPy."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from llm_unlearn import InputError, correlate
from llm_unlearn.metrics import correlation


def simulated(rows=400, seeds=3):
    """Each seed's shift is a common part plus noise of the same size."""
    generator = np.random.default_rng(0)
    truth = generator.normal(size=rows)
    ids = np.arange(rows)
    scores = pd.DataFrame({"id": ids, "forecast": truth, "noise": generator.normal(size=rows)})
    scores["loss"] = truth + 2 * generator.normal(size=rows)
    shifts = [
        pd.DataFrame({"id": ids, "seed": seed, "shift": truth + generator.normal(size=rows)})
        for seed in range(seeds)
    ]
    return scores, pd.concat(shifts, ignore_index=True)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=3, max_size=20))
def test_spearman_with_ties_equals_scipys(pairs):
    x, y = np.array(pairs, dtype=float).T
    if len(set(x)) == 1 or len(set(y)) == 1:
        assert np.isnan(correlation.spearman(x, y))
    else:
        assert correlation.spearman(x, y) == pytest.approx(stats.spearmanr(x, y).statistic)


def test_five_rows_by_hand_in_any_order():
    scores = pd.DataFrame({"id": list("abcde"), "risk": [1, 2, 3, 4, 5]})
    shifts = pd.DataFrame({"id": list("edcba"), "shift": [5, 3, 4, 1, 2]})
    (line,) = correlate(scores, shifts).to_dict("records")
    assert line["spearman"] == pytest.approx(1 - 6 * 4 / (5 * 24))
    assert line["p"] == pytest.approx(2 * stats.t.sf(0.8 * (3 / 0.36) ** 0.5, df=3))
    assert (line["n"], line["precision_top10"], line["bias"]) == (5, 1, 0)
    assert (line["slope"], line["mean_error"]) == pytest.approx((0.8, 0.8))


def test_intervals_equal_scipys_bootstrap():
    scores, shifts = simulated(rows=100, seeds=1)
    line = correlate(scores, shifts).set_index("score").loc["forecast"]
    samples = scores["forecast"], scores["loss"], shifts["shift"]

    def both(forecast, loss, shift):
        own = stats.spearmanr(forecast, shift).statistic
        return own, own - stats.spearmanr(loss, shift).statistic

    peer = stats.bootstrap(samples, both, paired=True, n_resamples=1000, method="percentile", rng=1)
    low, high = peer.confidence_interval
    assert line["best_baseline"] == "loss"
    assert [line["ci_low"], line["lead_ci_low"]] == pytest.approx(low, abs=0.03)
    assert [line["ci_high"], line["lead_ci_high"]] == pytest.approx(high, abs=0.03)


def test_the_true_common_part_reaches_the_ceiling():
    table = correlate(*simulated(rows=800)).query("score == 'forecast'").set_index("seed")
    assert list(table.index) == ["0", "1", "2", "mean"]
    assert table["seed_spearman"].tolist() == pytest.approx([0.48] * 4, abs=0.04)
    assert table["spearman"].tolist() == pytest.approx(table["ceiling"].tolist(), abs=0.04)
    assert correlation.ceiling(0.5, 3) == pytest.approx((1.5 / 2) ** 0.5)


def test_precision_counts_ties_by_chance():
    target = np.arange(20.0)
    assert correlation.top_precision(np.zeros(20), target) == pytest.approx(0.1)
    assert correlation.top_precision(np.roll(target, -1), target) == 0.5


def test_a_constant_score_has_no_correlation():
    scores, shifts = simulated(rows=20, seeds=1)
    table = correlate(scores.assign(loss=1.0), shifts).set_index("score")
    assert table["spearman"].isna().to_dict() == {"forecast": False, "noise": False, "loss": True}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s, t: (s[1:], t), "have a shift but no score"),
        (lambda s, t: (s, t[1:]), "lack a shift for some seeds"),
        (lambda s, t: (pd.concat([s, s[:1]]), t), "repeat the ids '0'"),
        (lambda s, t: (s.assign(loss="0,5"), t), "'loss' .* not a finite number"),
        (lambda s, t: (s, t.assign(shift=np.inf)), "'shift' .* not a finite number"),
        (lambda s, t: (s, t.drop(columns="shift")), "`shift` or `gap`"),
    ],
)
def test_tables_that_do_not_match_are_refused(spoil, message):
    with pytest.raises(InputError, match=message):
        correlate(*spoil(*simulated(rows=10)))
