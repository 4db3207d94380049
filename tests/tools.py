"""Runs other programs, for tests."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def unavailable(reason):
    """Skip on a user's machine, but fail in CI, which installs everything."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require(program, path=None):
    return shutil.which(program, path=path) or unavailable(f"{program} is not installed")


def run(*command, check=True, cwd=ROOT, **environment):
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=cwd, env={**os.environ, **environment}
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def python(*arguments, **options):
    return run(sys.executable, *arguments, **options)
