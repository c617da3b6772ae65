"""TERM, KILL, a full disk and a rival job: a rerun always ends with the unbroken run's result."""

import errno
import fcntl
import resource
import shutil

import pandas as pd
import pytest
from launch import assert_same_weights, finish, start, wait_for

import llm_unlearn
from llm_unlearn import InputError
from llm_unlearn.store.locks import locked

LONG = ["model.dtype=float32", "finetune.epochs=60", "finetune.lr=2e-4", "lora.rank=2"]


def finetune(world, out, *overrides):
    return llm_unlearn.finetune(world.model, world.everything, out, overrides=[*LONG, *overrides])


def start_finetune(processes, world, out, *overrides):
    arguments = ["--model", world.model, "--data", world.everything, "--out", out]
    return start(processes, "-m", "llm_unlearn", "finetune", *arguments, *LONG, *overrides)


def checkpoints(out):
    return list(out.parent.glob(f".{out.name}.partial/*.checkpoint"))


@pytest.fixture(scope="module")
def unbroken(world, tmp_path_factory):
    return finetune(world, tmp_path_factory.mktemp("unbroken") / "adapter")


@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1)])
def test_term_checkpoints_and_another_process_count_resumes(
    world, unbroken, tmp_path, before, after
):
    out = tmp_path / "adapter"
    job = start_finetune(before, world, out, "checkpoint_seconds=0")
    wait_for(lambda: checkpoints(out), job)
    job.terminate()
    step = finish(job, succeeds=False).split("checkpoint after step ")[1].split(".")[0]
    assert 0 < int(step) < 180
    assert not out.exists()

    assert f"resuming after step {step}\n" in finish(start_finetune(after, world, out))
    assert_same_weights(out, unbroken)
    assert not checkpoints(out)


def test_kill_resumes_from_the_timers_checkpoint(world, unbroken, tmp_path):
    out = tmp_path / "adapter"
    job = start_finetune(1, world, out, "checkpoint_seconds=0.05")
    wait_for(lambda: checkpoints(out), job)
    job.kill()
    finish(job, succeeds=False)

    # The same checkpoint must not serve other settings.
    shutil.copytree(tmp_path / ".adapter.partial", tmp_path / ".other.partial")
    other = finetune(world, tmp_path / "other", "finetune.epochs=1")
    assert len(pd.read_csv(other / "history.csv")) == 3

    assert_same_weights(finetune(world, out), unbroken, tolerance=0)


# Runs a recipe in forked children, each killed just before one more of its renames.
KILLER = """
import gc, itertools, os, signal, sys
import bitsandbytes, rouge_score.rouge_scorer, llm_unlearn, llm_unlearn.commands.run
from transformers import LlamaForCausalLM

gc.freeze()  # or each child would walk, and so copy, all that has been imported
recipe, out, *overrides = sys.argv[1:]
renames, kills = itertools.count(), 0

def kill_at(moment):
    def hook(event, _):
        if event == "os.rename" and next(renames) == moment:
            os.kill(os.getpid(), signal.SIGKILL)
    return hook

for moment in itertools.count(1):
    if not (child := os.fork()):
        sys.addaudithook(kill_at(moment))
        llm_unlearn.run(recipe, out, overrides=overrides)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status != -signal.SIGKILL:
        print("killed", moment - 1, "times")
        sys.exit(status)
"""


def test_a_run_killed_again_and_again_ends_right(recipe, tmp_path):
    settings = ["checkpoint_seconds=0", "finetune.epochs=2", "unlearn.epochs=2"]
    llm_unlearn.run(recipe, tmp_path / "killed", overrides=[*settings, "seed=1"])  # to be replaced
    output = finish(start(1, "-c", KILLER, recipe, tmp_path / "killed", *settings))
    assert int(output.split("killed ")[1].split()[0]) >= 8

    llm_unlearn.run(recipe, tmp_path / "whole", overrides=settings)
    for name in ("scores.csv", "shifts.csv", "correlations.csv"):
        assert (tmp_path / "killed" / name).read_text() == (tmp_path / "whole" / name).read_text()


@pytest.mark.parametrize("checkpoint_seconds", [0, 300], ids=["in a checkpoint", "in the result"])
def test_a_full_disk_leaves_no_result_and_a_rerun_finishes(world, tmp_path, checkpoint_seconds):
    """A limit on the size of files makes writes fail part-way, as a full disk does."""
    settings = ["finetune.epochs=2", f"checkpoint_seconds={checkpoint_seconds}"]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2048, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            finetune(world, tmp_path / "adapter", *settings)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not (tmp_path / "adapter").exists()
    assert not checkpoints(tmp_path / "adapter")
    outs = [finetune(world, tmp_path / name, *settings) for name in ("adapter", "whole")]
    assert_same_weights(*outs, tolerance=0)


def test_a_second_job_waits_for_the_first_and_takes_its_result(world, unbroken, tmp_path):
    out = tmp_path / "adapter"
    with locked(out):
        job = start_finetune(1, world, out)
        assert any("Waiting for another job" in line for line in job.stdout)
        assert not list(tmp_path.glob("*.partial"))
        shutil.copytree(unbroken, out)
    assert "is up to date" in finish(job)


def test_a_disk_without_locks_is_refused_at_once(world, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.raises(InputError, match="disk with file locks"):
        finetune(world, tmp_path / "adapter")
