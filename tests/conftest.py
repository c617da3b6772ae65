import gc
import io
import logging
import os
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from hypothesis import settings
from launch import Workers
from shop import Shop

import llm_unlearn

settings.register_profile("quick", max_examples=30, derandomize=True, deadline=None, database=None)
settings.register_profile("thorough", max_examples=2000, deadline=None, database=None)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

torch.set_num_threads(1)  # tiny models gain nothing from more
os.environ["OMP_NUM_THREADS"] = "1"

# Tests compare numbers closely, so they do not let the hardware choose bfloat16.
SMALL = ["model.dtype=float32", "lora.rank=4", "lora.alpha=8"]


def pytest_collection_modifyitems(items):
    """Tests that share a costly fixture go to one xdist worker, so that it is built once."""
    for item in items:
        fixtures = item._fixtureinfo.name2fixturedefs
        if "workers" in fixtures:
            item.add_marker(pytest.mark.xdist_group("workers"))
        elif any(each[-1].scope == "module" for each in fixtures.values()):
            item.add_marker(pytest.mark.xdist_group(item.path.stem.removeprefix("test_")))


def pytest_runtest_setup():
    """Each load of a model collects garbage, which need not walk what earlier tests imported."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(scope="session", autouse=True)
def key_file(tmp_path_factory):
    """Tests, and the processes that they start, leave the user's own key alone."""
    os.environ["LLM_UNLEARN_KEY_FILE"] = str(tmp_path_factory.mktemp("key") / "key")


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    """A tiny Llama, 5 forget and 13 retain rows, and an adapter that has learned them all."""
    root = tmp_path_factory.mktemp("world")
    forget, retain = tiny.records("forget_perturbed")[:5], tiny.records("retain_perturbed")[:13]
    world = SimpleNamespace(
        model=tiny.save(root / "model"),
        forget=tiny.write_jsonl(root / "forget.jsonl", forget),
        retain=tiny.write_jsonl(root / "retain.jsonl", retain),
        everything=tiny.write_jsonl(root / "all.jsonl", retain + forget),
        adapter=root / "adapter",
        overrides=SMALL,
    )
    training = [*SMALL, "finetune.epochs=30", "finetune.lr=0.02", "finetune.batch_size=9"]
    llm_unlearn.finetune(world.model, world.everything, world.adapter, overrides=training)
    return world


@pytest.fixture(scope="session")
def workers():
    """Two and three launched processes, by their number. Each set starts when it is first used."""
    with closing(Workers(2)) as two, closing(Workers(3)) as three:
        yield {2: two, 3: three}


@pytest.fixture
def recipe(world, tmp_path):
    """A recipe file that runs every stage on `world` in seconds."""
    path = tmp_path / "tiny.yaml"
    path.write_text(f"""
model: {{name: "{world.model}", dtype: float32}}
data: {{forget: "{world.forget}", retain: "{world.retain}"}}
lora: {{rank: 4, alpha: 8}}
finetune: {{epochs: 4, lr: 0.02}}
unlearn: {{method: npo, epochs: 3, lr: 0.01, batch_size: 3}}
""")
    return path


@pytest.fixture
def tofu():
    if not os.environ.get("TOFU_DIR"):
        pytest.skip("set TOFU_DIR to a folder with the TOFU data")
    return Path(os.environ["TOFU_DIR"])


@pytest.fixture
def logged():
    """Returns what the package has logged since the test began."""
    log, handler = logging.getLogger("llm_unlearn"), logging.StreamHandler(io.StringIO())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    yield handler.stream.getvalue
    log.removeHandler(handler)


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    return Shop(tmp_path_factory.mktemp("shop"))
