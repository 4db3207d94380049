"""The manual's pages, and the paper's two studies as users start them."""

import io
import json
import random
import re
import runpy
import tarfile
import types

import click
import pytest

from tests.tools import ROOT, figures

tweets = types.SimpleNamespace(**runpy.run_path(str(ROOT / "examples/studies/tweets.py")))

GLOVE = {"good": 1, "bad": -1, "day": 0, "café": 0.5, "<user>": 0.25}


@pytest.mark.parametrize("page", ["docs/mpc.md", "docs/privacy.md"])
def test_the_pages_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


def study(name, folder, *options):
    plot = folder / "plot.png"
    found = figures(f"examples/{name}.py", "--quick", "--plot", plot, *options, OMP_NUM_THREADS="1")
    assert plot.read_bytes().startswith(b"\x89PNG")
    return found


def test_logistic_regression_finds_the_true_coefficients(tmp_path):
    errors = study("logistic_regression", tmp_path)["errors"]
    assert len(errors) == 6
    assert errors[-1] < 0.03 < errors[0]


def test_logistic_regression_matches_scikit_learn_on_a_real_table(tmp_path):
    assert study("logistic_regression", tmp_path, "--table")["max_error"] < 1e-6


def write_leaf(folder, encoding="utf-8", newline="\n"):
    """Five users, of whom the last has too few tweets. Each split is in two files."""
    chance = random.Random(0)
    for split, counts in (("train", [30, 30, 40, 40, 20]), ("test", [4] * 5)):
        (folder / "data" / split).mkdir(parents=True)
        for part, users in enumerate(([0, 1], [2, 3, 4])):
            data = {}
            for user in users:
                y = [chance.randrange(2) for _ in range(counts[user])]
                texts = [f"{['Bad', 'Good'][label]} day &amp; café" for label in y]
                x = [["1", "Mon Apr 06 2009", "NO_QUERY", f"u{user}", t, "training"] for t in texts]
                data[f"u{user}"] = {"x": x, "y": y}
            leaf = {
                "users": list(data),
                "num_samples": [counts[u] for u in users],
                "user_data": data,
            }
            (folder / "data" / split / f"all_data_{part}.json").write_text(
                json.dumps(leaf), encoding
            )
    lines = [f"{word} {' '.join([str(value)] * 100)}\n" for word, value in GLOVE.items()]
    (folder / "glove.twitter.27B.100d.txt").write_text("".join(lines), encoding, newline=newline)
    return folder


@pytest.mark.parametrize("saved", [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_leaf_and_glove_are_read(tmp_path, saved):
    corpus = tweets.load(write_leaf(tmp_path, *saved))
    assert [len(client.labels) for client in corpus.clients] == [30, 30, 40, 40]
    assert len(corpus.test.labels) == 16
    for words, labels in [*corpus.clients, corpus.test]:
        expected = [[2 * label - 1, 0, 0.5] + [0] * 22 for label in labels.tolist()]
        assert corpus.vectors[words][..., 99].tolist() == expected


@pytest.mark.parametrize(
    ("pattern", "content", "cause"),
    [
        ("**/test/*.json", None, r"has no test/\*.json"),
        ("**/train/*0.json", b"[1, 2]", "not in LEAF's format"),
        ("**/train/*1.json", None, "needs three users"),
        ("glove*", None, "one file like glove"),
        ("glove*", b"good 1 2 3", "100 numbers a line"),
        ("glove*", "good 1".encode("utf-16"), "must be UTF-8"),
        ("glove*", b"", "none of the tweets' words"),
    ],
)
def test_bad_folders_are_explained(tmp_path, pattern, content, cause):
    for path in write_leaf(tmp_path).glob(pattern):
        path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(click.ClickException, match=cause):
        tweets.load(tmp_path)


def packed(files):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return data.getvalue()


def test_vaders_archive_is_read(tmp_path):
    rated = b"1\t2.5\tSo good :)\r\n2\t-1\tSo bad\r\n3\t0\tSo so\r\n" * 100
    inner = packed({"hutto_ICWSM_2014/tweets_GroundTruth.txt": rated})
    files = {
        f"{tweets.VADER}/additional_resources/hutto_ICWSM_2014.tar.gz": inner,
        f"{tweets.VADER}/vaderSentiment/vader_lexicon.txt": b"good\t1.9\t0.9\t[2, 1]\r\n",
    }
    (tmp_path / f"{tweets.VADER}.tar.gz").write_bytes(packed(files))
    corpus = tweets.load(tmp_path)
    assert (sum(len(client.labels) for client in corpus.clients), len(corpus.test.labels)) == (
        180,
        20,
    )
    assert corpus.test.words.count_nonzero(1).tolist() == (2 + corpus.test.labels).tolist()


def test_the_lstm_learns_in_all_three_ways(tmp_path):
    found = study("sentiment_lstm", tmp_path, "--data", write_leaf(tmp_path))
    assert (found["data"], found["clients"], found["weights"]) == ("Sentiment140", 4, 187_457)
    assert {name: max(curve) for name, curve in found["accuracy"].items()} == {
        "FedAvg": 1,
        "FedAdam": 1,
        "Central": 1,
    }
