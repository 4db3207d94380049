import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import falkor_torch as ft
from tests.aggregation.federation import Federation, sent, vector


def test_an_upload_sent_twice_counts_once(federation):
    first, second, *_ = federation.uploads()
    total = federation.total([first, second, sent(first)])
    assert torch.equal(total.words, first.words + second.words)
    assert total.cohort.clients == sorted([first.client, second.client])


def test_a_closed_funnel_takes_nothing(federation):
    first, second, *_ = federation.uploads()
    funnel = ft.Funnel(federation.job.round(0))
    funnel.add(first)
    total = funnel.close()
    for late in (lambda: funnel.add(second), lambda: funnel.merge(federation.total([second]))):
        with pytest.raises(ft.ProtocolError, match="closed"):
            late()
    assert funnel.close() is total
    assert torch.equal(total.words, first.words)


def test_whatever_is_refused_leaves_the_sum_untouched(federation):
    first, second, third, _ = federation.uploads()
    funnel = ft.Funnel(federation.job.round(0))
    funnel.add(first)
    refusals = [
        (federation.uploads()[0], "already sent a different upload"),
        (replace(first, words=first.words.roll(1)), "already sent a different upload"),
        (federation.uploads(1)[1], "for round 1, not round 0"),
        (federation.uploads(context=b"other model")[1], "another context"),
        (Federation(vector(1, 2, 3)).uploads()[1], "is for job"),
        (replace(second, words=second.words[:-1]), "shape"),
        (replace(second, words=second.words[:1]), "shape"),
        (replace(second, words=second.words.double()), "dtype"),
        (replace(second, words=second.words.to("meta")), "device"),
        (replace(second, words=second.words.tolist()), "not a tensor"),
    ]
    for upload, cause in refusals:
        with pytest.raises(ft.ProtocolError, match=cause):
            funnel.add(upload)
    for child, cause in [([third, first], "already"), (federation.uploads(1), "for round 1")]:
        with pytest.raises(ft.ProtocolError, match=cause):
            funnel.merge(federation.total(child))
    with pytest.raises(ft.ArgumentError, match="Upload, not bytes"):
        funnel.add(second.to_bytes())
    assert funnel.close() == federation.total([first])


def test_a_full_funnel_refuses_newcomers_but_not_retries(federation):
    federation.clients.append(ft.Client(federation.job))
    *uploads, extra = federation.uploads()
    funnel = ft.Funnel(federation.job.round(0))
    funnel.merge(federation.total(uploads))
    funnel.add(uploads[0])
    for overfill in (lambda: funnel.add(extra), lambda: funnel.merge(federation.total([extra]))):
        with pytest.raises(ft.ProtocolError, match="max_clients is 4"):
            overfill()
    assert funnel.close() == federation.total(uploads)


def test_a_tree_equals_one_funnel(federation):
    uploads, round_ = federation.uploads(), federation.job.round(0)
    with torch.inference_mode():
        root = ft.Funnel(round_)
    root.merge(federation.total(uploads[:1]))
    root.add(uploads[1])
    root.merge(sent(ft.Funnel(round_).close()))
    root.merge(federation.total(uploads[2:]))
    assert root.close() == federation.total(uploads)
    assert federation.open(root.close()).mean["w"].tolist() == [0.5, 1, -2]


def test_threads_may_share_a_funnel():
    federation = Federation({"w": torch.ones(200_000)}, clients=8)
    uploads, funnel = federation.uploads(), ft.Funnel(federation.job.round(0))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(funnel.add, sorted(uploads * 3, key=id)))
    assert funnel.close() == federation.total(uploads)


def test_it_keeps_no_upload(federation):
    funnel, upload = ft.Funnel(federation.job.round(0)), federation.uploads()[0]
    funnel.add(upload)
    words = weakref.ref(upload.words)
    del upload
    assert words() is None


def test_rounds_leave_only_their_records_behind():
    update = {"w": torch.ones(10_000)}
    federation = ft.LocalFederation(update, 3, min_clients=2)
    federation.aggregate((i, update, 1) for i in range(3))
    tracemalloc.start()
    means = [
        weakref.ref(federation.aggregate((i, update, 1) for i in range(3)).mean["w"])
        for _ in range(200)
    ]
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert not any(mean() is not None for mean in means)
    assert kept < 200 * 2000
