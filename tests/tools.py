"""Runs other programs, for tests."""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

import falkor_torch as ft
from falkor_torch import _native

ROOT = Path(__file__).parents[1]


def unavailable(reason):
    """Skip on a user's machine, but fail in CI, which installs everything."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require(program, path=None):
    return shutil.which(program, path=path) or unavailable(f"{program} is not installed")


def require_cuda_home():
    try:
        return _native.find_cuda_home()
    except ft.BuildError as error:
        unavailable(str(error))


def run(*command, check=True, cwd=ROOT, **environment):
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=cwd, env={**os.environ, **environment}
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def python(*arguments, **options):
    return run(sys.executable, *arguments, **options)


def cuobjdump(*arguments):
    folders = [str(bin_) for root in sys.path for bin_ in Path(root).glob("nvidia/cu*/bin")]
    path = os.pathsep.join([*folders, os.environ["PATH"]])
    return run(require("cuobjdump", path), *arguments, PATH=path).stdout


def figures(*arguments, **environment):
    return json.loads(python(*arguments, "--json", **environment).stdout.splitlines()[-1])


def in_a_fork(call):
    """Return what a call returns in a forked child, or raise what it raises."""
    reading, writing = os.pipe()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if child == 0:
        signal.alarm(60)  # a hang then fails the test
        try:
            outcome = call()
        except Exception as error:
            outcome = error
        try:
            with open(writing, "wb") as pipe:
                pickle.dump(outcome, pipe)
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        outcome = pickle.load(pipe)
    os.waitpid(child, 0)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
