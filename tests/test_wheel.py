"""The built wheel works away from the checkout."""

import os
import subprocess
import sys

import tiny


def test_the_wheel_runs_the_quickstart_from_its_own_recipes_and_data(world, tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index"]
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=tiny.ROOT,
        check=True,
    )
    subprocess.run([*pip, "--target", tmp_path / "site", *tmp_path.glob("*.whl")], check=True)
    small = [f"model.name={world.model}", *world.overrides, "methods=[erase]", "finetune.epochs=1"]
    small += ["unlearn.per_method.erase.epochs=1", "audit.max_new_tokens=2"]
    result = subprocess.run(
        [
            sys.executable,
            tmp_path / "site/bin/llm-unlearn",
            "run",
            "quickstart",
            "--out",
            "run",
            *small,
        ],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
    )
    assert f"Report: {tmp_path / 'run' / 'report.html'}\nNext: " in result.stdout, result.stderr
    assert str(tmp_path / "site" / "llm_unlearn") in (tmp_path / "run" / "recipe.yaml").read_text()
