"""Recipes, overrides, and the messages for mistakes in them."""

from pathlib import Path
from typing import get_args

import pytest

from llm_unlearn import InputError
from llm_unlearn.commands.job import Job
from llm_unlearn.recipe.reading import dump_recipe, load_recipe, shipped_recipes
from llm_unlearn.recipe.settings import METHOD_NAMES, ScoreName
from llm_unlearn.runtime.files import digest
from llm_unlearn.scores.table import SCORES
from llm_unlearn.unlearning.methods import METHODS, configure


def test_a_child_changes_only_what_it_names_and_paths_follow_their_file(tmp_path):
    (tmp_path / "team").mkdir()
    (tmp_path / "team" / "base.yaml").write_text(
        "data: {forget: f.csv, retain: retain90}\nlora: {rank: 2, alpha: 3}\nmodel.name: a/b"
    )
    (tmp_path / "mine.yaml").write_text("extends: team/base.yaml\nlora: {rank: 5}")
    overrides = ["lora.targets=[q_proj,v_proj]", "unlearn.lr=1e-4", "data.system_prompt=a=b c"]
    recipe = load_recipe(tmp_path / "mine.yaml", overrides)
    assert (recipe.lora.rank, recipe.lora.alpha, recipe.lora.targets) == (
        5,
        3,
        ["q_proj", "v_proj"],
    )
    assert recipe.data.forget == str(tmp_path / "team" / "f.csv")
    assert (recipe.data.retain, recipe.model.name) == ("retain90", "a/b")
    assert (recipe.unlearn.lr, recipe.data.system_prompt) == (1e-4, "a=b c")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("unlearn.epoch=3", r"Unknown key unlearn\.epoch\. Did you mean unlearn\.epochs\?"),
        ("fintune.lr=3", r"Did you mean finetune\.lr\?"),
        ("unlearn.per_method.npo.bta=3", r"Did you mean unlearn\.per_method\.npo\.beta\?"),
        ("unlearn.lr=-1", "unlearn.lr: Input should be greater than 0"),
        ("unlearn.lr=.nan", "unlearn.lr"),
        ("unlearn.method=nop", "'npo'"),
        ("seeds=[1,1]", "each value once"),
        ("seed", "Write key=value"),
        ("seeds=[1,", "not valid YAML"),
    ],
)
def test_a_bad_override_names_the_key_and_the_fix(override, message):
    with pytest.raises(InputError, match=message):
        load_recipe(None, [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: r.yaml", "extends itself"),
        ("extends: quickstrat", r"Did you mean quickstart\?"),
        ("seed: 1\nseed: 2", "duplicate key"),
        ("- seed", "not a recipe"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_recipe(tmp_path / "r.yaml")


def test_settings_of_a_method_come_from_it_then_the_section_then_its_entry():
    overrides = ["unlearn.delta=1", "unlearn.lr=3", "unlearn.per_method.npo.lr=4"]
    section = load_recipe(None, overrides).unlearn
    assert configure("simnpo", section).loss_args == {"beta": 2.5, "delta": 1}
    assert configure("npo", section).loss_args == {"beta": 0.1}
    assert (configure("graddiff", section).lr, configure("npo", section).lr) == (3, 4)


def test_recipes_can_name_every_method_and_score():
    assert set(METHOD_NAMES) == set(METHODS)
    assert set(get_args(ScoreName)) == set(SCORES)


@pytest.mark.parametrize("name", shipped_recipes())
def test_shipped_recipes_compare_the_default_with_three_published_methods(name):
    fewer = {"smollm2-135m/tofu-medium": [], "smollm2-135m/full-weights": ["npo"]}
    others = fewer.get(name, ["graddiff", "npo", "simnpo"])
    assert load_recipe(name).run_methods == ["erase", *others]


def test_quickstart_finds_its_data_from_anywhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    request = Job(load_recipe("quickstart"), tmp_path).request
    assert (len(request.forget), len(request.retain)) == (16, 48)


def test_an_overridden_method_wins_over_the_recipes_list():
    assert load_recipe("quickstart", ["unlearn.method=npo"]).run_methods == ["npo"]


def test_a_tilde_in_an_override_is_the_home_folder():
    assert load_recipe(None, ["curvature.dir=~/store"]).curvature.dir == str(Path.home() / "store")


@pytest.mark.parametrize("text", ["You are #1", "#1", "2024-02-30", "~tickets.csv", "007"])
def test_an_overrides_text_stays_whole(text):
    recipe = load_recipe(None, [f"data.system_prompt={text}", f"data.table={text}"])
    assert (recipe.data.system_prompt, recipe.data.table) == (text, text)
    assert text in dump_recipe(recipe)


def test_a_later_choice_of_rows_replaces_an_earlier_one():
    def chosen(*more):
        return load_recipe(None, ["data.forget_where={a: 1}", *more]).data.forget_where

    assert chosen("data.forget_where={user.name: Bo}") == {"user.name": ["Bo"]}
    assert chosen("data.forget_where.user.name=Bo") == {"user.name": ["Bo"]}
    assert chosen("data.forget_where=null") == {}


def test_a_saved_recipe_has_the_same_fingerprint(tmp_path):
    recipe = load_recipe("quickstart")
    (tmp_path / "recipe.yaml").write_text(dump_recipe(recipe))
    assert digest(load_recipe(tmp_path / "recipe.yaml").model_dump()) == digest(recipe.model_dump())
