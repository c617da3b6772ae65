"""Commands, and real processes over gloo, started as a user would start them."""

import os
import subprocess
import sys
import time

import torch
from click.testing import CliRunner
from safetensors.torch import load_file

from llm_unlearn import cli

ACCELERATE = [sys.executable, "-m", "accelerate.commands.launch"]


def command(*arguments):
    """A command in this process."""
    return CliRunner().invoke(cli.main, list(map(str, arguments)), catch_exceptions=False)


def start(processes, *arguments, on_gpu=False):
    """Start `python ARGUMENTS`, through `accelerate launch` if there is more than one process."""
    several = ["--multi_gpu", "--num_processes", processes, "--main_process_port", 0]
    launcher = [*ACCELERATE, *several, "--num_machines", 1] if processes > 1 else [sys.executable]
    return subprocess.Popen(
        [str(word) for word in (*launcher, *arguments)],
        env=os.environ
        | ({} if on_gpu else {"ACCELERATE_USE_CPU": "1", "CUDA_VISIBLE_DEVICES": ""}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, succeeds=True):
    """All that the process printed, once it has ended as expected."""
    try:
        output, _ = process.communicate(timeout=600)
    finally:
        process.terminate()
    assert (process.returncode == 0) == succeeds, output
    return output


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.01)


def assert_same_weights(first, second, tolerance=1e-5):
    weights = [load_file(*folder.glob("*model.safetensors")) for folder in (first, second)]
    torch.testing.assert_close(*weights, atol=tolerance, rtol=0)
