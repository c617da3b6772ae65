"""The scripts in slurm/: first with a stub for the package, then with the tiny model."""

import re
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import psutil
import pytest
import slurm_cluster
from accelerate.commands.config.config_args import load_config_from_file
from launch import assert_same_weights

import llm_unlearn
from llm_unlearn.recipe.reading import load_recipe
from llm_unlearn.store.manifest import read_manifest

pytestmark = pytest.mark.xdist_group("slurm")

ROOT = Path(__file__).parents[1]
LAUNCH, SWEEP = ROOT / "slurm" / "launch.sbatch", ROOT / "slurm" / "sweep.sh"

PROMPT = """It's "odd":  $HOME, $$, `id`, * and \\ too"""
AWKWARD = "data.system_prompt='" + PROMPT.replace("'", "''") + "'"
OUT = """my "run's" folder"""

# Stands in for `llm-unlearn`. It leaves its arguments and environment in files named after its
# rank, or its array task, and then does what the test says.
STUB = r"""
[[ $1 == trials ]] && exec printf '0 npo 0\n1 npo 1\n'
me=${SLURM_ARRAY_TASK_ID:-$RANK}
env -0 > "environment-$me"
printf '%s\0' "$@" > "arguments-$me"
await() { until [[ -e $1 ]]; do sleep 0.1; done; }
"""

# Trains until TERM, then takes its time over a checkpoint. Once requeued, it has nothing to do.
TRAINING = """
[[ -v SLURM_RESTART_COUNT ]] && exit
trap 'trap "" TERM; sleep 2; touch "checkpoint-$me"; exit 143' TERM
touch "training-$me"
await never
"""


def install(folder, **programs):
    """Write bash scripts, and return a PATH on which they come first."""
    for name, text in programs.items():
        (folder / name).write_text(f"#!/bin/bash\n{text}\n")
        (folder / name).chmod(0o755)
    return f"{folder}:{slurm_cluster.PATH}"


def stub(cluster, behaviour=""):
    cluster.env["PATH"] = install(cluster.home, **{"llm-unlearn": STUB + behaviour})


def launched(folder, me):
    """The environment and the arguments that a process got."""
    variables, arguments = (
        (folder / f"{name}-{me}").read_text().split("\0")[:-1]
        for name in ("environment", "arguments")
    )
    return dict(variable.split("=", 1) for variable in variables), arguments


@pytest.fixture(scope="module")
def daemons():
    if reason := slurm_cluster.unavailable():
        pytest.skip(reason)
    with slurm_cluster.running() as root:
        yield root


@pytest.fixture
def cluster(daemons, tmp_path):
    cluster = slurm_cluster.Cluster(daemons, tmp_path)
    yield cluster
    print(cluster.logs())  # pytest shows it after a failure
    cluster.clear()


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_the_scripts_pass_shellcheck():
    subprocess.run(["shellcheck", *(ROOT / "slurm").iterdir()], check=True)


@pytest.mark.parametrize(
    ("name", "kind", "machines"),
    [("one-gpu", "NO", 1), ("one-node", "MULTI_GPU", 1), ("multi-node", "MULTI_GPU", 2)],
)
def test_accelerate_loads_the_configs(name, kind, machines):
    config = load_config_from_file(str(ROOT / "recipes" / "accelerate" / f"{name}.yaml"))

    assert (config.distributed_type, config.num_machines) == (kind, machines)
    assert config.num_processes >= machines
    assert config.mixed_precision == "no"


def test_a_fake_srun_playing_two_nodes_sees_ranks_0_and_1_and_intact_arguments(tmp_path):
    path = install(
        tmp_path,
        **{"llm-unlearn": STUB},
        scontrol=r"[[ $2 == hostnames ]] && printf 'a\nb\n' || echo NodeAddr=address-of-$3 Port=1",
        srun='while [[ $1 == -* ]]; do shift; done; SLURM_NODEID=0 "$@"; SLURM_NODEID=1 "$@"',
    )
    job = {"JOB_ID": 7, "JOB_NODELIST": "a,b", "JOB_NUM_NODES": 2, "NODEID": 0, "CPUS_ON_NODE": 8}
    env = slurm_cluster.environment(PATH=path, **{f"SLURM_{k}": str(v) for k, v in job.items()})
    command = ["run", "my recipe.yaml", "--out", OUT, AWKWARD, "", "a=two\nlines"]

    subprocess.run([shutil.copy(LAUNCH, tmp_path), *command], cwd=tmp_path, env=env, check=True)

    for node in "01":
        options, passed = launched(tmp_path, node)
        assert (options["WORLD_SIZE"], options["LOCAL_RANK"]) == ("2", "0")
        assert options["MASTER_ADDR"] == "address-of-a"
        assert passed == command


@pytest.mark.parametrize("status", [0, 3])
def test_eight_processes_that_end_together_give_their_status(tmp_path, status):
    path = install(
        tmp_path,
        **{"llm-unlearn": f"sleep 0.05; exit $((RANK == 5 ? {status} : 0))"},
        scontrol="echo NodeAddr=a",
        srun='while [[ $1 == -* ]]; do shift; done; "$@"',
    )
    job = {"JOB_ID": 7, "JOB_NODELIST": "a", "JOB_NUM_NODES": 1, "NODEID": 0}
    job |= {"CPUS_ON_NODE": 8, "GPUS_ON_NODE": 8}
    env = slurm_cluster.environment(PATH=path, **{f"SLURM_{k}": str(v) for k, v in job.items()})

    assert {subprocess.run([LAUNCH, "run"], env=env).returncode for _ in range(8)} == {status}


@pytest.mark.parametrize(
    ("given", "message"),
    [(["quickstart", "folder"], "Usage"), (["quickstart", "--out", "x", "sed=1"], "mean seed?")],
)
def test_a_mistaken_sweep_submits_nothing(tmp_path, given, message):
    env = slurm_cluster.environment(PATH=install(tmp_path, sbatch="touch submitted"))

    done = subprocess.run([SWEEP, *given], cwd=tmp_path, env=env, capture_output=True, text=True)

    assert done.returncode == 2
    assert message in done.stderr
    assert not (tmp_path / "submitted").exists()


def test_each_gpu_gets_a_process(cluster):
    stub(cluster)

    job = cluster.submit("--nodes=2", "--gpus-per-node=2", "--cpus-per-task=2", LAUNCH, "run")

    assert cluster.finish(job) == ["COMPLETED"]
    found = [launched(cluster.home, rank)[0] for rank in "0123"]
    assert [each["WORLD_SIZE"] + each["LOCAL_RANK"] for each in found] == ["40", "41", "40", "41"]


def test_array_tasks_get_their_own_trial_and_port(cluster):
    stub(cluster)

    cluster.submit("--array=0-1", "--nodelist=n1", LAUNCH, "run")
    cluster.finish()

    options, passed = zip(*(launched(cluster.home, task) for task in "01"), strict=True)
    assert passed == (["run", "--trial", "0"], ["run", "--trial", "1"])
    assert options[0]["MASTER_PORT"] != options[1]["MASTER_PORT"]


def test_a_failure_of_one_process_stops_the_others_and_is_not_requeued(cluster):
    stub(cluster, "((me < 3)) && await never; await arguments-0; exit 1")

    job = cluster.submit("--nodes=2", "--gpus-per-node=2", LAUNCH, "run")

    assert cluster.finish(job) == ["FAILED"]
    assert cluster.field(job, "Restarts") == "0"
    stubs = (" ".join(each.info["cmdline"] or []) for each in psutil.process_iter(["cmdline"]))
    assert not [line for line in stubs if f"{cluster.home}/llm-unlearn" in line]


@pytest.mark.parametrize("partition", ["main", "graceful"])
def test_a_preempted_job_checkpoints_and_is_requeued(cluster, partition):
    stub(cluster, TRAINING)
    job = cluster.submit(f"--partition={partition}", "--nodelist=n1", LAUNCH, "run")
    cluster.wait_for_file("training-0")

    cluster.submit("--partition=urgent", "--nodelist=n1", "--cpus-per-task=2", "--wrap=true")

    cluster.wait_for_file("checkpoint-0")
    cluster.wait_for_requeue(job)


@pytest.mark.parametrize(
    ("signal", "requeues", "state"),
    [([], "20", "CANCELLED"), (["--batch", "--signal=USR1"], "0", "FAILED")],
    ids=["cancelled", "out of requeues"],
)
def test_a_job_that_must_not_come_back_still_checkpoints(cluster, signal, requeues, state):
    stub(cluster, TRAINING)
    cluster.env["MAX_REQUEUES"] = requeues
    job = cluster.submit(LAUNCH, "run")
    cluster.wait_for_file("training-0")

    cluster.call("scancel", *signal, job)

    assert cluster.finish(job) == [state]
    assert cluster.field(job, "Restarts") == "0"
    assert (cluster.home / "checkpoint-0").exists()


def sweep(cluster, *given):
    """The ids of the shared job, the array and the last job."""
    return cluster.call(SWEEP, *given).split()[1::2]


@pytest.mark.parametrize(
    ("failing", "first_state"), [("finetune", "FAILED"), ("--trial 0", "COMPLETED")]
)
def test_a_failure_in_a_sweep_leaves_no_job_pending(cluster, failing, first_state):
    stub(cluster, f'[[ $* != *"{failing}"* ]]')

    shared, _, rest = sweep(cluster, "recipe", "--out", OUT)

    assert cluster.finish(shared, rest) == [first_state, "CANCELLED"]


def test_the_time_limit_requeues_only_the_array_task_that_nears_it(cluster):
    stub(cluster, TRAINING)
    array = cluster.submit("--array=0-1", "--time=60", LAUNCH, "run")
    other, last = f"{array}_0", f"{array}_1"  # the last task's job id is the array's
    for task in "01":
        cluster.wait_for_file(f"training-{task}")

    cluster.call("scontrol", "update", f"JobId={last}", "EndTime=now+110")
    cluster.wait_for_requeue(last)

    assert [path.name for path in cluster.home.glob("checkpoint-*")] == ["checkpoint-1"]
    assert (cluster.field(other, "JobState"), cluster.field(other, "Restarts")) == ("RUNNING", "0")


def assert_same_run(found, expected):
    adapters = sorted(path.relative_to(expected) for path in expected.rglob("adapter*.safetensors"))
    assert len(adapters) >= 3
    for name in adapters:
        assert_same_weights(found / name.parent, expected / name.parent, 1e-4)
    for name in ("scores.csv", "shifts.csv"):
        tables = [pd.read_csv(folder / name) for folder in (found, expected)]
        pd.testing.assert_frame_equal(*tables, atol=1e-3, rtol=1e-3)
    assert (found / "correlations.csv").exists()


def test_a_sweep_gives_the_tables_of_one_process(cluster, recipe):
    overrides = ["methods=[graddiff, npo]", AWKWARD]

    shared, trials, rest = sweep(cluster, recipe, "--out", OUT, *overrides, "--", "--time=59")
    llm_unlearn.run(recipe, cluster.home / "expected", overrides=overrides)

    assert cluster.finish(shared, f"{trials}_0", f"{trials}_1", rest) == ["COMPLETED"] * 4
    assert_same_run(cluster.home / OUT, cluster.home / "expected")
    assert cluster.field(rest, "TimeLimit") == "00:59:00"
    for task, method in enumerate(["graddiff", "npo"]):
        built = re.findall(
            r"(?:finetune|retrain|unlearn): (\S+) took", cluster.log(f"{trials}_{task}")
        )
        assert built == [f"{method}-seed0"]
    assert not re.search(r"(finetune|retrain|rank|unlearn|measure): \S+ took", cluster.log(rest))


# The tiny model trains faster than a signal travels. So until the job has been requeued, each
# worker waits for TERM at the end of its fourth step, which is inside the second epoch.
SLOW_STEP = """
import itertools, os, pathlib, time

if "RANK" in os.environ and "SLURM_RESTART_COUNT" not in os.environ:
    from llm_unlearn.training.checkpoints import Checkpoint

    steps = itertools.count(1)

    def is_due(checkpoint):
        if next(steps) == 4:
            pathlib.Path("training-" + os.environ["RANK"]).touch()
            while not checkpoint.terminated:
                time.sleep(0.1)
        return False

    Checkpoint.is_due = is_due
"""


def test_a_sharded_two_node_job_is_requeued_and_gives_the_result_of_one_process(cluster, recipe):
    (cluster.home / "sitecustomize.py").write_text(SLOW_STEP)
    cluster.env["PYTHONPATH"] = str(cluster.home)
    out, expected = cluster.home / OUT, cluster.home / "expected"
    words = ["run", recipe, "--out", OUT, AWKWARD, "model.shard=true"]
    job = cluster.submit("--nodes=2", LAUNCH, *words)
    llm_unlearn.run(recipe, expected, overrides=[AWKWARD])
    for rank in "01":
        cluster.wait_for_file(f"training-{rank}")

    cluster.call("scancel", "--batch", "--signal=USR1", job)

    assert cluster.finish(job) == ["COMPLETED"]
    assert cluster.field(job, "Restarts") == "1"
    assert re.search(
        r"checkpoint after step (\d+)\..*resuming after step \1\n", cluster.log(job), re.S
    )
    assert {step["processes"] for step in read_manifest(out)["steps"].values()} == {2}
    assert load_recipe(out / "recipe.yaml").data.system_prompt == PROMPT
    assert_same_run(out, expected)
