"""The command line, the examples and the benchmarks, as users start them."""

import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from falkor_torch import cli
from tests.tools import ROOT, figures, python, unavailable

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
RESNET_EXAMPLE = "examples/resnet18_fashion_mnist.py"


def test_the_demo_learns_as_well_as_plain_fedavg():
    found = figures("-m", "falkor_torch", "demo")
    assert found["accuracy"] > 0.9
    assert found["accuracy"] == pytest.approx(found["plain_accuracy"], abs=0.02)
    assert found["max_error"] < 1e-6
    assert found["masking_seconds"] > 0


def test_info_says_which_back_end_runs_and_why():
    found = figures("-m", "falkor_torch", "info", FALKOR_AES_BACKEND="")
    assert found["backend"] == found["usable_backends"].split(", ")[0]
    forced = python("-m", "falkor_torch", "info", FALKOR_AES_BACKEND="portable").stdout
    assert re.search(r"backend +portable\nreason +FALKOR_AES_BACKEND", forced)


def test_an_unknown_back_end_is_an_error_without_a_traceback():
    done = python("-m", "falkor_torch", "info", check=False, FALKOR_AES_BACKEND="sse9")
    assert done.returncode == 1
    assert re.fullmatch(r"Error: FALKOR_AES_BACKEND is 'sse9'.*portable\n", done.stderr)


def commands(group, path=()):
    yield path
    for name, command in getattr(group, "commands", {}).items():
        yield from commands(command, (*path, name))


@pytest.mark.parametrize("path", list(commands(cli.main)), ids=" ".join)
def test_every_command_explains_itself(path):
    done = CliRunner().invoke(cli.main, [*path, "--help"])
    assert (done.exit_code, done.output.startswith("Usage:")) == (0, True)


def test_every_link_in_the_docs_leads_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
                assert anchor in slugs, (page.name, file, anchor)


def test_the_resnet_example():
    if not FASHION_MNIST.exists():
        unavailable("Debian's dataset-fashion-mnist is not installed")
    found = figures(RESNET_EXAMPLE, "--quick", "--data", FASHION_MNIST)
    assert found["max_error"] < 1e-5
    assert found["accuracy"] > 0.15


def test_the_resnet_example_names_a_missing_file(tmp_path):
    done = python(RESNET_EXAMPLE, "--data", tmp_path, check=False)
    assert "has no train-images-idx3-ubyte.gz" in done.stderr


def test_the_opacus_example():
    found = figures("examples/opacus_secure_mode.py", "--quick")
    assert found["accuracy"] > 0.5
    assert 0 < found["epsilon"] < 10


def test_the_replicated_shares_example():
    found = figures("examples/replicated_shares.py", "--quick")
    assert (found["max_error"], found["masks_repeated"]) == (0, 0)


def test_the_benchmarks_run():
    if not Path("/usr/include/openssl/evp.h").exists():
        unavailable("OpenSSL's headers are not installed")
    rows = figures(
        "-m", "benchmarks", "--quick", "kernels", "roles", "memory", "scale", "generators"
    )
    assert all(row["ratio"] > 0 for row in rows if row["target"] is not None)
    for work in ("mask_sum", "derive_keys", "Client.mask", "Server.share", "Funnel.add", "normal_"):
        assert any(row["name"].startswith(work) and row["target"] for row in rows)


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/generators.md"])
def test_the_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert snippets
    exec("\n".join(snippets), {})
