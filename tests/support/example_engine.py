"""Builds and runs examples/engine as a user would, outside the checkout."""

import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_to(folder):
    return shutil.copytree(ROOT / "examples/engine", folder)


def build(project, *options):
    run("cmake", "-S", project, "-B", project / "build", "-G", "Ninja", *options)
    run("cmake", "--build", project / "build", "--target", "example_engine")
    return next(path for path in (project / "build").rglob("example_engine") if path.is_file())


def check_two_runs(program, folder):
    cold, warm = (run(program, folder).splitlines() for _ in range(2))
    assert (cold[0], warm[0]) == ("cached 0 of 200 tokens", "cached 192 of 200 tokens")
    assert warm[1:] == cold[1:]
    assert len(cold) == 9
    assert any(len(set(line.split())) == 2 for line in cold[1:]), "the fork never diverged"
