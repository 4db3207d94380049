"""Labelled tweets as word numbers, and a fixed vector for each word."""

import html
import io
import json
import random
import re
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeAlias

import click
import torch
from torch import Tensor

WORDS = 25  # of a tweet; the rest is cut
DIMENSIONS = 100
FEWEST_TWEETS = 31  # of a user, as in the paper
VADER = "vaderSentiment-3.3.2"
_TOKEN = re.compile(r"[:;=]-?[()dp]|<3|\w+(?:'\w+)?|[!?]")

Tweet: TypeAlias = tuple[list[str], int]  # its words, and 1 if it is positive


class Batch(NamedTuple):
    """Word numbers, with 0 after a tweet's end and 1 for a word with no vector, and labels."""

    words: Tensor
    labels: Tensor


class Corpus(NamedTuple):
    """Each client's tweets, those for testing, and a row for each word number."""

    name: str
    clients: list[Batch]
    test: Batch
    vectors: Tensor


def load(folder: Path | None) -> Corpus:
    """Read LEAF's Sentiment140 and GloVe from a folder, or else VADER's tweets."""
    if folder is None:
        return _vader(_download_vader())
    archive = folder / f"{VADER}.tar.gz"
    return _vader(archive) if archive.is_file() else _sentiment140(folder)


def _sentiment140(folder: Path) -> Corpus:
    train, test = _read_leaf(folder, "train"), _read_leaf(folder, "test")
    users = [user for user in train if len(train[user]) + len(test.get(user, [])) >= FEWEST_TWEETS]
    clients = [train[user] for user in users if train[user]]
    held_out = [tweet for user in users for tweet in test.get(user, [])]
    if len(clients) < 3 or not held_out:
        raise click.ClickException(
            f"{folder} needs three users with {FEWEST_TWEETS} or more tweets, and some of theirs "
            "under test/; have LEAF split by sample (-t sample)"
        )
    vectors = _read_glove(folder, _vocabulary([*clients, held_out]))
    return _numbered("Sentiment140", clients, held_out, vectors)


def _read_leaf(folder: Path, split: str) -> dict[str, list[Tweet]]:
    if not (paths := sorted(folder.glob(f"**/{split}/*.json"))):
        raise click.ClickException(f"{folder} has no {split}/*.json of LEAF's Sentiment140")
    tweets: dict[str, list[Tweet]] = {}
    for path in paths:
        try:
            for user, data in json.loads(path.read_bytes())["user_data"].items():
                for fields, label in zip(data["x"], data["y"], strict=True):
                    tweets.setdefault(user, []).append((_words(fields[4]), int(int(label) > 0)))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise click.ClickException(f"{path} is not in LEAF's format: {error!r}") from None
    return tweets


def _read_glove(folder: Path, wanted: set[str]) -> dict[str, Tensor]:
    if len(paths := sorted(folder.rglob("glove*100d.txt"))) != 1:
        raise click.ClickException(
            f"{folder} must have one file like glove.twitter.27B.100d.txt, not {len(paths)}"
        )
    vectors = {}
    try:
        with paths[0].open(encoding="utf-8-sig") as lines:
            for word, _, numbers in (line.partition(" ") for line in lines):
                if word in wanted:
                    vectors[word] = torch.tensor([*map(float, numbers.split())]).view(DIMENSIONS)
    except (ValueError, RuntimeError) as error:
        raise click.ClickException(
            f"{paths[0]} must be UTF-8, with a word and {DIMENSIONS} numbers a line: {error}"
        ) from None
    if not vectors:
        raise click.ClickException(f"{paths[0]} has none of the tweets' words")
    return vectors


def _vader(archive: Path) -> Corpus:
    """Deal out the tweets at random, as they name no users.

    In place of GloVe, a word's vector is random, with its rating in VADER's lexicon added along
    one direction.
    """
    with tarfile.open(archive) as outer:
        lexicon = _member(outer, f"{VADER}/vaderSentiment/vader_lexicon.txt")
        study = _member(outer, f"{VADER}/additional_resources/hutto_ICWSM_2014.tar.gz")
    with tarfile.open(fileobj=io.BytesIO(study)) as inner:
        rated = _rows(_member(inner, "hutto_ICWSM_2014/tweets_GroundTruth.txt"))
    tweets = [(_words(text), int(float(mean) > 0)) for _, mean, text in rated if float(mean) != 0]
    random.Random(0).shuffle(tweets)
    held_out, train = tweets[: len(tweets) // 10], tweets[len(tweets) // 10 :]

    ratings = {word: float(rating) for word, rating, _ in _rows(lexicon)}
    words = sorted(_vocabulary([tweets]))
    direction, *noise = torch.randn(len(words) + 1, DIMENSIONS, generator=torch.manual_seed(0))
    vectors = {
        word: 0.4 * row + 0.05 * ratings.get(word, 0) * direction
        for word, row in zip(words, noise, strict=True)
    }
    return _numbered("VADER's tweets", [train[i::100] for i in range(100)], held_out, vectors)


def _download_vader() -> Path:
    """Have pip fetch the source distribution, which alone has the tweets, once."""
    archive = Path(torch.hub.get_dir(), f"{VADER}.tar.gz")
    if not archive.exists():
        options = ["--no-deps", "--no-binary=:all:", "--no-build-isolation", "--quiet"]
        pip = [sys.executable, "-m", "pip", "download", *options, f"--dest={archive.parent}"]
        subprocess.run([*pip, VADER.replace("-", "==")], stdout=sys.stderr, check=False)
    if not archive.exists():
        raise click.ClickException(f"pip cannot fetch {archive.name}; name its folder with --data")
    return archive


def _member(archive: tarfile.TarFile, name: str) -> bytes:
    if (file := archive.extractfile(name)) is None:
        raise click.ClickException(f"{name} is not a file")
    return file.read()


def _rows(table: bytes) -> Iterator[list[str]]:
    return (line.split("\t", 2) for line in table.decode().splitlines() if line)


def _words(text: str) -> list[str]:
    return _TOKEN.findall(html.unescape(text).lower())[:WORDS]


def _vocabulary(groups: list[list[Tweet]]) -> set[str]:
    return {word for tweets in groups for words, _ in tweets for word in words}


def _numbered(
    name: str, clients: list[list[Tweet]], test: list[Tweet], vectors: dict[str, Tensor]
) -> Corpus:
    numbers = {word: number for number, word in enumerate(vectors, start=2)}

    def batch(tweets: list[Tweet]) -> Batch:
        rows = [
            [numbers.get(w, 1) for w in words] + [0] * (WORDS - len(words)) for words, _ in tweets
        ]
        return Batch(torch.tensor(rows), torch.tensor([float(label) for _, label in tweets]))

    table = torch.cat([torch.zeros(2, DIMENSIONS), torch.stack(list(vectors.values()))])
    return Corpus(name, [batch(tweets) for tweets in clients], batch(test), table)
