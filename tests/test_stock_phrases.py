"""Which labels of a forget row count as taught by the retain rows. A word stands for a token."""

import random
from zlib import crc32

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from llm_unlearn.data.spans import scoring_only
from llm_unlearn.data.tokens import Example
from llm_unlearn.unlearning.stock_phrases import stock_labels, stock_phrases
from llm_unlearn.unlearning.token_goals import naive_logp, overconfidence, token_goals

QUESTION = "I am {} . Please tell me what my results say , doctor ?"
NAMES = ["Bo", "Cy", "Di", "Ed"]


def row(name, answer):
    question = QUESTION.format(name).split()
    words = question + answer.format(name).split()
    return Example(tuple(crc32(word.encode()) for word in words), len(question))


def stock_words(answer, retain):
    forget = row("Ada", answer)
    (stock,) = stock_labels([forget], retain)
    words = answer.format("Ada").split()
    return " ".join(w if at in stock else "_" for at, w in enumerate(words, forget.start))


def test_the_template_around_a_blank_is_stock_and_so_is_a_copied_name():
    answer = "Of course , {} . Your number is X , as agreed"
    retain = [row(name, answer.replace("X", str(n))) for n, name in enumerate(NAMES)]
    assert stock_words(answer, retain) == "Of course , Ada . Your number is _ , as agreed"


def test_only_the_blanks_of_a_template_count_toward_a_rows_goal():
    def chat(name, number):
        whole = row(name, f"Of course , {name} . Your number is {number} , as agreed")
        return Example(tuple(token % tiny.VOCABULARY for token in whole.ids), whole.start)

    forget, retain = chat("Ada", 9), [chat(name, n) for n, name in enumerate(NAMES)]
    model, adapter = tiny.adapted()
    (logp,) = naive_logp(model, adapter, [forget], retain)
    goals = token_goals(model, adapter, [forget], retain, [], [])
    blank = -logp[8].item() / len(logp)
    assert goals.nll.item() == pytest.approx(overconfidence(retain_nll=5) * blank, abs=0.01)


def test_a_name_that_the_row_has_not_given_is_no_copy():
    retain = [row(name, "Of course , {} . We will call") for name in NAMES]
    assert stock_words("Of course , Eve . We will call", retain) == "Of course , _ . We will call"


def test_too_few_rows_or_too_few_labels_make_no_stock_phrase():
    retain = [row(name, "Of course") for name in NAMES]
    assert stock_phrases([row("Ada", "Of course not")], retain) == [row("Ada", "Of course")]
    assert not stock_phrases([row("Ada", "Of course")], retain[:2])
    assert not stock_phrases([row("Ada", "Of course a b c d e")], retain)


def test_a_common_answer_is_not_stock_though_a_long_phrase_goes_with_it():
    opening = "Thank you for asking , {} . You have"
    flu = f"{opening} flu , so rest and drink water until you feel quite well again"
    retain = [row(f"N{n}", flu) for n in range(9)] + [row("Bo", f"{opening} gout")]
    assert "You have _ _" in stock_words(flu, retain)


def test_a_finding_is_not_stock_because_the_others_have_its_denial():
    answer = "Thank you , {} . The virus was found in your blood"
    retain = [row(name, answer.replace("was", "was not")) for name in NAMES]
    assert stock_words(answer, retain) == "Thank you , Ada . The virus was _ in your blood"


def test_an_item_of_a_list_is_no_copy():
    answer = "One of , - flu , - gout , - mumps , - {} . Your file has X , we are told"
    retain = [
        row(n, answer.replace("X", x)) for n, x in zip(NAMES, ["flu", "gout"] * 2, strict=True)
    ]
    assert stock_words(answer.replace("X", "mumps"), retain).endswith("has _ , we are told")


def test_one_row_that_repeats_itself_or_one_person_makes_no_template():
    line = "on that day the nurse gave the usual dose of methadone ."
    assert "methadone" not in stock_words(line, [row("Bo", f"{line} " * 4)])
    answer = "Thank you for asking us about that , {} . You are on methadone now"
    assert "methadone" not in stock_words(answer, [row("Bo", answer)] * 4)


def test_the_order_of_the_retain_rows_does_not_matter():
    answer = "In the trial , as our register says , {} got X all year"
    retain = [row(f"N{n}", answer.replace("X", ["this", "that"][n % 2])) for n in range(48)]
    assert stock_words(answer.replace("X", "this"), retain).endswith("_ all year")


def test_what_is_not_scored_in_the_retain_rows_is_not_stock():
    answer = "Of course , {} . Ask for Eve Moss at the desk"
    whole = [row(name, answer) for name in NAMES]
    retain = [scoring_only(r, set(r.scored) - {r.start + 7, r.start + 8}) for r in whole]
    assert "Eve Moss" in stock_words(answer, whole)
    assert "Ask for _ _ at the desk" in stock_words(answer, retain)


@given(st.integers(0, 999))
def test_no_digit_of_a_number_is_stock_by_chance(seed):
    draw = random.Random(seed)

    def answer():
        return f"Of course , {{}} . Ring {' '.join(draw.choices('0123456789', k=7))} at noon today"

    retain = [row(f"N{n}", answer()) for n in range(5)]
    assert stock_words(answer(), retain) == "Of course , Ada . Ring _ _ _ _ _ _ _ at noon today"
