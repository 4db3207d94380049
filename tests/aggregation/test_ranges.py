"""The chunks equal the whole, and no stream masks two plaintexts."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import falkor_torch as ft
from falkor_torch import ops
from falkor_torch.aggregation import MeanDecoder
from falkor_torch.encoding import Section, sections
from falkor_torch.storage import blobs
from tests import oracle
from tests.aggregation.federation import Federation

PRIVACY = ft.Privacy(clip_norm=1, noise_multiplier=1e-3)
JOBS = {
    "default": {},
    "compact": {"encoding": ft.Encoding.compact(bound=16, max_weight=3)},
    "private": {"privacy": PRIVACY, "updates": "models"},
}


@pytest.fixture(autouse=True)
def _short_sections_and_copies_on_the_disk(monkeypatch):
    monkeypatch.setattr(sections, "SECTION_WORDS", 14)
    monkeypatch.setattr(blobs, "IN_MEMORY_BYTES", 0)


def model(floats_only=False):
    floats = {
        "odd": torch.randn(3),
        "complex": torch.randn(2, 7, dtype=torch.complex64).conj(),
        "none": torch.empty(0, 2),
        "transposed": torch.randn(19, 3).bfloat16().T,
        "permuted": torch.randn(2, 3, 4, 5).permute(2, 0, 3, 1).double(),
        "scalar": torch.randn(()).half(),
    }
    return floats if floats_only else floats | {"steps": torch.randint(99, (17,))}


@pytest.mark.parametrize("kind", JOBS)
def test_the_chunks_of_every_role_equal_the_whole(kind):
    start, *updates = (model(kind == "private") for _ in range(4))
    federation = Federation(start, 3, **JOBS[kind])
    job, round_ = federation.job, federation.round(0, model=start)
    funnel = ft.Funnel(round_)
    assert len(job.sections) > 7
    for weight, (client, update) in enumerate(zip(federation.clients, updates, strict=True), 1):
        with mock.patch("secrets.token_bytes", bytes), mock.patch("secrets.randbits", int):
            whole, chunked = (way(round_, update, weight) for way in (client.mask, client.begin))
        backwards = [chunked.chunk(index) for index in reversed(range(len(job.sections)))]
        assert torch.equal(torch.cat(backwards[::-1]), whole.words)
        assert list(chunked.checksums()) == oracle.checksums(whole.words)
        funnel.add(whole)
    total = funnel.close()
    shares = [server.share(total.cohort) for server in federation.servers]
    answers = [server.commit(total.cohort) for server in federation.servers]
    for answer, share in zip(answers, shares, strict=True):
        backwards = [answer.share(section) for section in reversed(job.sections)]
        assert torch.equal(torch.cat(backwards[::-1]), share.words)

    def parts_of(section):
        return [section.of(total.words), *(answer.share(section) for answer in answers)]

    mean = ft.reconstruct(job, total, shares).mean
    decoder = MeanDecoder(job, 3, round_.starts)
    torch.testing.assert_close(decoder.mean(job.sections, parts_of), mean, rtol=0, atol=0)


@pytest.mark.parametrize("elsewhere", [None, ft.mask_sum])
def test_any_range_of_a_noisy_share(elsewhere):
    federation = Federation({"w": torch.zeros(9001)}, 2, privacy=PRIVACY)
    cohort = federation.total(federation.uploads()).cohort
    server = ft.Server(federation.job, federation.identities[0], mask_sum=elsewhere)
    server.enrol(*(client.enrolments()[0] for client in federation.clients))
    whole, answer = federation.servers[0].share(cohort).words, server.commit(cohort)

    @given(st.integers(0, 9005) | st.integers(8995, 9005), st.integers(0, 40))
    def check(start, length):
        section = Section(start, min(start + length, 9005))
        assert torch.equal(answer.share(section), section.of(whole))

    check()
    with pytest.raises(ft.ArgumentError, match="not within the job's 9,005 words"):
        answer.share(Section(0, 9006))


def test_ivs_advance_across_both_halves():
    ivs = torch.tensor([[255] * 16, [0] * 8 + [255] * 7 + [254]], dtype=torch.uint8)
    keys = torch.ones(2, 32, dtype=torch.uint8)
    found = ft.mask_sum(keys, ops.masks.advanced(ivs, 2**38 + 3), 5)
    assert found.tolist() == oracle.mask_sum(keys.numpy(), ivs.numpy(), 5, 2**39 + 6).tolist()


def test_a_local_round_is_the_plain_mean_whatever_is_refused_in_a_late_section():
    start, *updates = (model() for _ in range(4))
    del start["scalar"]  # which the round then does not take off
    federation, refused = ft.LocalFederation(updates[0], 4, min_clients=2), []
    bad = {**model(), "scalar": torch.tensor(torch.nan).half()}
    items = [(0, updates[0], 1), (3, bad, 1), (1, updates[1], 2), (2, updates[2], 3)]
    result = federation.aggregate(items, model=start, on_error=lambda *why: refused.append(why))
    oracle.assert_is_mean(result.mean, updates, [1, 2, 3])
    assert [(index, "'scalar' holds nan" in str(error)) for index, error in refused] == [(3, True)]


def test_no_chunk_leaves_before_all_are_checked():
    federation = Federation(model(), 2)
    with pytest.raises(ft.EncodingError, match="'steps' holds"):
        federation.clients[0].begin(
            federation.round(0), model() | {"steps": torch.full((17,), 2**62)}
        )


@pytest.mark.parametrize("has_left", [False, True])
@pytest.mark.parametrize("value", [2.0, torch.nan])
def test_a_chunk_that_has_changed_does_not_leave(has_left, value):
    update = {"w": torch.ones(40)}
    federation = Federation(update, 2)
    upload = federation.clients[0].begin(federation.round(0), update)
    first = upload.chunk(1) if has_left else None
    update["w"][20] = value
    with pytest.raises(ft.EncodingError, match="changed while it was being sent"):
        upload.chunk(1)
    update["w"][20] = 1
    again = upload.chunk(1)
    assert first is None or torch.equal(again, first)


@pytest.mark.parametrize("privacy", [None, PRIVACY])
def test_nor_does_a_change_that_keeps_the_checksums(privacy):
    """Under privacy it is stopped even before the chunk has first left, as it passes the clip."""
    update = {"w": torch.zeros(40)}
    federation = Federation(update, 2, **({"privacy": privacy} if privacy else {}))
    upload = federation.clients[0].begin(federation.round(0), update)
    if privacy is None:
        upload.chunk(1)
    update["w"][20:23] += torch.tensor([1, -2, 1])
    with pytest.raises(ft.EncodingError, match="changed while it was being sent"):
        upload.chunk(1)


@given(st.data())
def test_a_wrong_word_in_any_section_gives_no_mean(data):
    federation = Federation({"w": torch.ones(50)}, 2)
    total = federation.total(federation.uploads())
    total.words[data.draw(st.integers(0, 53))] ^= 1 << data.draw(st.integers(0, 62))
    with pytest.raises(ft.IntegrityError):
        federation.job.output.ask(federation.servers, total)()


def test_under_privacy_a_damaged_section_is_not_blamed_on_the_noise():
    federation = Federation({"w": torch.zeros(50).half()}, 2, privacy=PRIVACY)
    total = federation.total(federation.uploads())
    total.words[0] ^= 1 << 60
    with pytest.raises(ft.IntegrityError):
        federation.job.output.ask(federation.servers, total)()


def test_a_long_complex_entry_is_measured_against_a_start_in_a_file(monkeypatch):
    monkeypatch.setattr(sections, "SECTION_WORDS", 100_000)
    start, update = (
        {"z": torch.randn(40_000, dtype=torch.complex64), "w": torch.randn(30_000)}
        for _ in range(2)
    )
    federation = Federation(start, 2, privacy=PRIVACY, updates="models")
    upload = federation.clients[0].begin(federation.round(0, model=start), update)
    assert [len(upload.chunk(index)) for index in range(2)] == [100_000, 10_004]


def test_a_round_keeps_its_own_copy_wherever_that_lies():
    start, update = {"w": torch.full((50,), 1e9)}, {"w": torch.full((50,), 1e9 + 64)}
    federation = Federation(start, 2, encoding=ft.Encoding.compact(bound=64, max_weight=1))
    round_ = federation.round(0, model=start)
    start["w"].zero_()
    total = federation.total([client.mask(round_, update) for client in federation.clients])
    assert torch.equal(federation.open(total, round_).mean["w"], update["w"])


def test_the_core_runs_without_mpc_and_finds_it_for_a_stored_job(tmp_path):
    from falkor_torch import mpc

    job = Federation({"w": torch.ones(1)}, release=mpc.FedAvg()).job
    (tmp_path / "job").write_bytes(job.to_bytes())
    program = """if True:
        import sys, torch, falkor_torch as ft
        model = {"w": torch.ones(1)}
        ft.LocalFederation(model, 2, min_clients=2).aggregate((i, model, 1) for i in range(2))
        assert "falkor_torch.mpc" not in sys.modules
        assert ft.Job.from_bytes(open(sys.argv[1], "rb").read()).works_on_shares
    """
    assert subprocess.run([sys.executable, "-c", program, tmp_path / "job"]).returncode == 0
