"""What a server sends is not authenticated, so editing it on the way makes the server a cheat."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

from falkor_torch.crypto import Identity
from falkor_torch.crypto.agreement import KeyPair
from falkor_torch.errors import ProtocolError
from falkor_torch.parties import Expect, Send
from falkor_torch.schemes import INPUT, Member, Setting
from falkor_torch.schemes.bodies import pack_ids, pack_table, unpack_table
from falkor_torch.schemes.pairwise import SHARES, UNMASK, Bell
from falkor_torch.schemes.relay import KEYS, Advert
from falkor_torch.schemes.shamir import SUMS
from falkor_torch.schemes.views import CONFIRM
from falkor_torch.simulator import PROTOCOLS, simulate

CLIENTS = SERVER = 20
VICTIM = 0
INPUTS = torch.arange(CLIENTS * 3).view(CLIENTS, 3)
PAIRWISE = ["bonawitz", "bell", "acorn"]
SECURE = [*PAIRWISE, "shamir", "shamir_unpacked", "stevens", "sharing_sharing"]


class Cheat:
    """Edits the tables that the server sends, and notes who gives away shares."""

    def __init__(self, **edits):
        self.edits = edits
        self.released = {}

    def __call__(self, envelope):
        if envelope.step in {UNMASK, SUMS}:
            self.released[envelope.sender] = envelope.body
        elif envelope.sender == SERVER and envelope.step in self.edits:
            rows = unpack_table(envelope.body, SERVER + 1)
            self.edits[envelope.step](envelope.receiver, rows)
            envelope = replace(envelope, body=pack_table(rows))
        return [(envelope, 0)]

    def run(self, name, active=True):
        return simulate(name, INPUTS, active_server=active, interfere=self)


def leave_out(rows, *clients):
    for client in clients:
        rows.pop(client, None)
    if SERVER in rows:
        rows[SERVER] = pack_ids(clients)


def split_views(receiver, rows):
    if receiver % 2:
        leave_out(rows, VICTIM)


def keep_the_camps_apart(receiver, rows):
    for sender in list(rows):
        if sender % 2 != receiver % 2:
            del rows[sender]


@pytest.mark.parametrize("name", SECURE)
def test_different_sets_are_noticed(name):
    with pytest.raises(ProtocolError, match=r"different set|confirmed the set"):
        Cheat(input=split_views).run(name)


@pytest.mark.parametrize("name", SECURE)
def test_hiding_the_disagreement_leaves_no_quorum(name):
    cheat = Cheat(**{INPUT: split_views, CONFIRM: keep_the_camps_apart})
    with pytest.raises(ProtocolError, match="confirmed the set"):
        cheat.run(name)
    if name in {"bonawitz", "shamir", "stevens"}:  # elsewhere a neighbourhood may be of one camp
        assert not cheat.released


@pytest.mark.parametrize("name", ["bonawitz", "stevens"])
def test_the_semi_honest_form_falls_for_different_sets(name):
    cheat = Cheat(input=split_views)
    with pytest.raises(ProtocolError, match="shares of a secret disagree"):
        cheat.run(name, active=False)
    assert Counter(sender % 2 for sender in cheat.released) == {0: 10, 1: 10}


@pytest.mark.parametrize("name", PAIRWISE)
def test_asking_for_both_kinds_of_share_at_once_aborts(name):
    # The victim's receipts ask for its seed, and the list for its key.
    cheat = Cheat(input=lambda _, rows: rows.update({SERVER: pack_ids([VICTIM])}))
    with pytest.raises(ProtocolError, match=r"receipts|says that we dropped out"):
        cheat.run(name)
    assert not any(VICTIM in unpack_table(body, SERVER) for body in cheat.released.values())


@pytest.mark.parametrize("name", PAIRWISE)
def test_asking_for_the_other_kind_afterwards_gets_no_answer(name):
    class AsksTwice(PROTOCOLS[name]):
        def server(self, me):
            total = yield from super().server(me)
            yield Send(INPUT, dict.fromkeys(total.clients, pack_table({SERVER: pack_ids([0])})))
            yield Expect(UNMASK, total.clients, 10_000, at_least=1)

    with pytest.raises(ProtocolError, match="needs 1 messages and has 0"):
        simulate(AsksTwice, INPUTS, active_server=True)


@pytest.mark.parametrize("name", SECURE)
@pytest.mark.parametrize("active", [False, True])
def test_a_set_that_is_too_small_is_refused(name, active):
    cheat = Cheat(input=lambda _, rows: leave_out(rows, *range(2, CLIENTS)))
    with pytest.raises(ProtocolError):
        cheat.run(name, active)
    assert not cheat.released


def test_the_count_cannot_be_kept_up_by_naming_nobody_as_missing():
    protocol, lax = (PROTOCOLS["bonawitz"](Setting(CLIENTS, 3, True)) for _ in range(2))
    lax.setting = replace(lax.setting, dropout_rate=0.45)
    protocol.server = lambda me: lax.server(replace(me, setting=lax.setting))
    cheat = Cheat(input=lambda _, rows: rows.update({SERVER: b""}))
    drop = dict.fromkeys(range(9), KEYS)  # which leaves just a threshold
    with pytest.raises(ProtocolError, match="does not name as missing"):
        simulate(lambda _: protocol, INPUTS, drop=drop, active_server=True, interfere=cheat)
    assert not cheat.released


@pytest.mark.parametrize("name", SECURE)
def test_swapped_keys_are_noticed(name):
    def swap(_, rows):
        rows.update({peer: KeyPair.generate().public + row[32:] for peer, row in rows.items()})

    with pytest.raises(ProtocolError, match="are not its own"):
        Cheat(**{KEYS: swap}).run(name)


@pytest.mark.parametrize("name", PAIRWISE)
def test_a_client_that_is_cut_off_from_its_peers_sends_no_input(name):
    def isolate(receiver, rows):
        for sender in list(rows)[2:] if receiver == VICTIM else ():
            del rows[sender]

    report = Cheat(**{SHARES: isolate}).run(name)
    assert "of our holders shared" in report.left[VICTIM]
    assert torch.equal(report.sum, INPUTS[1:].sum(0))


def test_a_client_refuses_to_serve_too_many_others():
    class Crowds(Bell):
        def __init__(self, setting):
            super().__init__(setting)
            assert self.graph.most_peers == 4 * self.graph.degree.holders < setting.clients

        def server(self, me):
            adverts = yield Expect(KEYS, self.setting.everyone, 128)
            yield Send(KEYS, dict.fromkeys(adverts, pack_table(adverts)))
            yield Expect(SHARES, adverts, 10_000, at_least=1)

    with pytest.raises(ProtocolError, match="where the limit is"):
        simulate(Crowds, INPUTS.repeat(3, 1), active_server=True, corrupt_rate=0, dropout_rate=0)


@pytest.mark.parametrize("name", ["bonawitz", "shamir"])
def test_a_wrong_share_aborts(name):
    def flip(envelope):
        if (envelope.sender, envelope.step) in {(3, UNMASK), (3, SUMS)}:
            body = bytearray(envelope.body)
            body[-8] ^= 1
            envelope = replace(envelope, body=body)
        return [(envelope, 0)]

    with pytest.raises(ProtocolError, match="a client sent a wrong one"):
        simulate(name, INPUTS, interfere=flip)


@pytest.mark.parametrize("name", PAIRWISE)
def test_a_colluder_cannot_cancel_a_mask_by_showing_anothers_key(name):
    colluder, victim, honest = range(3)  # so that the victim's two masks have opposite signs
    members, hidden = {}, {}

    class Watched(PROTOCOLS[name]):
        def client(self, me, values):
            members[me.id] = me
            return super().client(me, values)

    def copy_key(envelope):
        if (envelope.step, envelope.receiver) == (KEYS, victim):
            rows, me = unpack_table(envelope.body, 3), members[colluder]
            keys = Advert.key(rows[colluder], 0) + Advert.key(rows[honest], 1)
            rows[colluder] = keys + me.identity.sign(me.label("advert") + keys)
            envelope = replace(envelope, body=pack_table(rows))
        return [(envelope, 0)]

    protocol = Watched(Setting(3, 3, active_server=True))
    hide = protocol.masks.hide
    protocol.masks.hide = lambda me, values, seeds: hide(
        me, values, hidden.setdefault(me.id, seeds)
    )
    simulate(lambda _: protocol, INPUTS[:3], active_server=True, interfere=copy_key)
    assert len({*hidden[victim].added, *hidden[victim].subtracted}) == 3


def test_two_peers_that_show_one_key_get_different_channels():
    me = Member(1, Setting(3, 1), Identity.generate(), [], bytes(32))
    copied = KeyPair.generate().public
    channels = Advert(me, signed=False).connect({0: copied, 2: copied})
    assert channels.secret(0, b"mask") != channels.secret(2, b"mask")
