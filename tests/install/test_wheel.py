"""The package as users install it, away from the checkout."""

import json
import shutil
import sys
import sysconfig

import pytest

from tests.tools import ROOT, python, require, run


@pytest.fixture
def checkout(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "checkout", ignore=ignored)


@pytest.fixture
def venv(tmp_path):
    """A new environment that borrows this one's libraries, but not its falkor_torch."""
    folder = tmp_path / "venv"
    python("-m", "venv", "--without-pip", folder)
    (site,) = folder.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder


def install(venv, *arguments, **environment):
    pip = [venv / "bin/python", "-m", "pip", "install", "--no-deps", "--ignore-installed"]
    run(*pip, "--no-cache-dir", *arguments, cwd=venv, **environment)


def falkor(venv, *arguments, **environment):
    program, cache = venv / "bin/falkor", str(venv / "cache")
    done = run(program, *arguments, "--json", cwd=venv, TORCH_EXTENSIONS_DIR=cache, **environment)
    return json.loads(done.stdout.splitlines()[-1])


def test_from_a_git_url_it_compiles_at_first_use(checkout, venv):
    git = [require("git"), "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        run(*git, *command, cwd=checkout)
    install(venv, f"git+file://{checkout}")
    shutil.rmtree(checkout)
    assert falkor(venv, "demo", "--quick")["max_error"] < 1e-6
    program = "import torchcsprng; print(torchcsprng.__file__)"
    assert run(venv / "bin/python", "-c", program, cwd=venv).stdout.startswith(str(venv))
    assert falkor(venv, "info")["cpu_library"].startswith(str(venv / "cache"))


def test_built_ahead_from_an_sdist_it_needs_no_compiler(checkout, venv, tmp_path):
    python("-c", "from setuptools import build_meta; build_meta.build_sdist('..')", cwd=checkout)
    (sdist,) = tmp_path.glob("*.tar.gz")
    wheel = [sys.executable, "-m", "pip", "wheel", "--no-build-isolation", "--no-deps", sdist]
    run(*wheel, "--no-cache-dir", cwd=tmp_path, TORCH_CUDA_ARCH_LIST="9.0")
    install(venv, *tmp_path.glob("*.whl"))
    assert falkor(venv, "demo", "--quick", PATH="/nowhere")["max_error"] < 1e-6
    assert "ahead of time" in falkor(venv, "info", PATH="/nowhere")["cpu_library"]
    assert not (venv / "cache").exists()
