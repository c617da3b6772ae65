"""A user's own loss, from a file or a package."""

import pytest
from launch import assert_same_weights

import llm_unlearn
from llm_unlearn import InputError

SOURCE = """
from pathlib import Path
import torch.nn.functional as F

Path(__file__).with_name("ran").touch()

def mine(batch, sharpness, margin=0.0):
    return -2 / sharpness * F.logsigmoid(sharpness * (batch.nll - margin))

def averaged(batch):
    return -batch.nll.mean()

def deep(batch):
    return batch.hidden().sum()
"""
ARGUMENTS = "unlearn.loss_args={sharpness: 1, margin: 4}"


@pytest.fixture
def file(tmp_path):
    (tmp_path / "my_losses.py").write_text(f"{SOURCE}# {tmp_path}")
    return tmp_path / "my_losses.py"


def unlearn(world, out, method, *overrides):
    settings = [*world.overrides, "unlearn.lr=0.005", *overrides]
    rows = world.model, world.forget, world.retain
    llm_unlearn.unlearn(*rows, out=out, adapter=world.adapter, method=method, overrides=settings)
    return out


def test_a_loss_from_a_file_or_a_package_equals_the_shipped_one(world, file, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    shipped = unlearn(
        world, tmp_path / "shipped", "simnpo", "unlearn={beta: 1, loss_args: {delta: 4}}"
    )
    for number, method in enumerate([f"{file}:mine", "my_losses:mine"]):
        assert_same_weights(unlearn(world, tmp_path / str(number), method, ARGUMENTS), shipped, 0)


def test_a_changed_file_gives_a_new_result(world, file, tmp_path):
    weights = (
        unlearn(world, tmp_path / "out", f"{file}:mine", ARGUMENTS) / "adapter_model.safetensors"
    )
    before = weights.read_bytes()
    file.write_text(file.read_text().replace("- margin", "- margin - 1"))
    unlearn(world, tmp_path / "out", f"{file}:mine", ARGUMENTS)
    assert weights.read_bytes() != before


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("{}:mine", [], "missing a required argument: 'sharpness'"),
        ("{}:mine", [ARGUMENTS, "unlearn.loss_args.margn=1"], "margn has no effect"),
        ("{}:other", [], "has no function other"),
        ("nowhere.py:mine", [], "Could not import nowhere.py"),
        ("{}:averaged", [], "one value a row"),
        ("{}:deep", [], "Mark it"),
    ],
)
def test_a_loss_that_cannot_work_is_explained(world, file, tmp_path, name, overrides, message):
    with pytest.raises(InputError, match=message):
        unlearn(world, tmp_path / "out", name.format(file), *overrides)


def test_a_run_files_it_by_name_and_its_saved_recipe_runs_no_code(recipe, file, tmp_path):
    with recipe.open("a") as text:
        text.write("methods: [npo, my_losses.py:mine]\n")
    own = ["unlearn.per_method.mine.loss_args.sharpness=1"]
    result = llm_unlearn.run(recipe, tmp_path / "run", overrides=own)
    assert set(result.correlations["method"]) == {"npo", "mine"}
    assert (tmp_path / "run" / "unlearned" / "mine-seed0").is_dir()

    (tmp_path / "ran").unlink()
    file.write_text(file.read_text() + " changed")
    with pytest.raises(InputError, match="If you trust that code"):
        llm_unlearn.run(tmp_path / "run" / "recipe.yaml", tmp_path / "run")
    llm_unlearn.report(tmp_path / "run")
    assert not (tmp_path / "ran").exists()
