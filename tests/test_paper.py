"""`python -m benchmarks.paper`. Its GPU half is in native/test_gpu_baseline.py."""

import json
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from benchmarks import scaling
from benchmarks.paper import figures
from benchmarks.paper.__main__ import main
from benchmarks.paper.contenders import CORE, OPENSSL, TINY_AES
from tests.tools import ROOT, unavailable


def paper(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize("threads", [1], indirect=True)  # restores what the command changes
def test_a_run_draws_what_the_docs_show_and_can_be_drawn_again(tmp_path, monkeypatch, threads):
    if not Path("/usr/include/openssl/evp.h").exists():
        unavailable("OpenSSL's headers are not installed")
    monkeypatch.setattr(figures, "GRID_CLIENTS", [4, 16, 256])
    monkeypatch.setattr(figures, "GRID_WORDS", [10, 1000, 100_000])
    monkeypatch.setattr(figures, "STUDY_CLIENTS", [10, 100])
    output = paper("--quick", "--json", "--device", "cpu", tmp_path / "first").stdout
    smallest, *_, largest = json.loads(output)["grid"]
    assert smallest["fraction"] == {CORE: 1, OPENSSL: 1, TINY_AES: 1}
    assert largest["fraction"] == {CORE: 100 / 256, OPENSSL: 100 / 256, TINY_AES: 1 / 256}

    (tmp_path / "saved.json").write_text(output, encoding="utf-8-sig")
    paper("--saved", tmp_path / "saved.json", tmp_path / "again")
    plots = sorted((tmp_path / "first").iterdir())
    assert plots[0].name == "paper-cpu-figure-11.png"
    for plot in plots:
        assert plot.read_bytes() == (tmp_path / "again" / plot.name).read_bytes()
        assert f"(images/{plot.name})" in (ROOT / "docs/paper.md").read_text()


@pytest.mark.parametrize(
    ("most_words", "expected"), [(999, (2, 1)), (25, (8, 0.25)), (1, (16, 0.125))]
)
def test_a_fraction_is_scaled_up(monkeypatch, most_words, expected):
    monkeypatch.setattr(scaling, "best_times", lambda call, repeats: [2])
    rows = torch.empty(8, 32)
    found = scaling.on_fewer_clients([print], rows, rows, 10, most_words=most_words, repeats=1)
    assert found == [expected]


def test_it_says_what_is_wrong_before_it_measures(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "torch sees none" in paper("--device", "cuda").stderr
    for text in ("", "[]", "{}", '{"version": 1}'):
        (file := tmp_path / "other.json").write_text(text)
        assert "is not the output" in paper("--saved", file, tmp_path).stderr
    assert "needs a FOLDER" in paper("--saved", file).stderr
    assert "cannot make" in paper(file / "plots").stderr
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in paper(tmp_path).stderr
