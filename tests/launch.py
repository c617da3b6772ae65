"""Commands, and real processes over gloo, started as a user would start them."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from threading import Timer

import torch
from click.testing import CliRunner
from safetensors.torch import load_file

from llm_unlearn import cli

ACCELERATE = [sys.executable, "-m", "accelerate.commands.launch"]
PATIENCE = 600  # seconds; only a broken test waits this long


def command(*arguments):
    """A command in this process."""
    return CliRunner().invoke(cli.main, list(map(str, arguments)), catch_exceptions=False)


def start(processes, *arguments, on_gpu=False, stdin=None):
    """Start `python ARGUMENTS`, through `accelerate launch` if there is more than one process."""
    several = ["--multi_gpu", "--num_processes", processes, "--main_process_port", 0]
    launcher = [*ACCELERATE, *several, "--num_machines", 1] if processes > 1 else [sys.executable]
    return subprocess.Popen(
        [str(word) for word in (*launcher, *arguments)],
        env=os.environ
        | ({} if on_gpu else {"ACCELERATE_USE_CPU": "1", "CUDA_VISIBLE_DEVICES": ""}),
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, succeeds=True):
    """All that the process printed, once it has ended as expected."""
    try:
        output, _ = process.communicate(timeout=PATIENCE)
    finally:
        process.terminate()
    assert (process.returncode == 0) == succeeds, output
    return output


class Workers:
    """Launched processes that run one command after another, and so import the libraries once.

    After a command that failed or was not waited for, the next one gets new processes.
    """

    LOOP, DONE = Path(__file__).with_name("launch_loop.py"), "Every worker is done."

    def __init__(self, processes):
        self.processes, self.launched, self.is_busy = processes, None, False

    def start(self, *arguments):
        """Start `llm-unlearn ARGUMENTS`."""
        if self.is_busy:
            self.close()
        if not self.launched:
            self.launched = start(self.processes, self.LOOP, self.DONE, stdin=subprocess.PIPE)
        self.is_busy = True
        print(json.dumps(list(map(str, arguments))), file=self.launched.stdin, flush=True)

    def finish(self):
        """All that the command printed, once it has succeeded in every process."""
        output, alarm = "", Timer(PATIENCE, self.launched.terminate)
        alarm.start()
        try:
            while self.DONE not in (line := self.launched.stdout.readline()):
                assert line, output
                output += line
        finally:
            alarm.cancel()
        self.is_busy = False
        return output

    def close(self):
        """Idle processes must end well when their input does."""
        launched, was_busy = self.launched, self.is_busy
        self.launched, self.is_busy = None, False
        if was_busy:
            launched.terminate()
            launched.communicate(timeout=PATIENCE)
        elif launched:
            finish(launched)


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.01)


def assert_same_weights(first, second, tolerance=1e-5):
    weights = [load_file(*folder.glob("*model.safetensors")) for folder in (first, second)]
    torch.testing.assert_close(*weights, atol=tolerance, rtol=0)
