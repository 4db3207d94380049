import pytest
from hypothesis import given
from hypothesis import strategies as st

from falkor_torch import ProtocolError
from falkor_torch.parties import Envelope, Expect, Party, Send, run_together
from falkor_torch.parties import party as party_module


def listen(*expects):
    inboxes = []
    for expect in expects:
        inboxes.append((yield expect))
    return inboxes


def started(*expects):
    party = Party(0, listen(*expects))
    assert not list(party.run())
    return party


def deliver(party, sender, body, step="a", serial=0):
    party.receive(Envelope(sender, 0, step, serial, body))
    list(party.run())


def test_programs_exchange_a_recurring_step():
    def add_up(me):
        total, others = me + 1, {0, 1, 2} - {me}
        for _ in range(3):
            yield Send("total", dict.fromkeys(others, bytes([total])))
            total += sum(body[0] for body in (yield Expect("total", others, 1)).values())
        return total

    assert run_together({me: add_up(me) for me in range(3)}) == {0: 54, 1: 54, 2: 54}


@given(st.permutations([(sender, serial) for sender in (1, 2) for serial in range(3)] * 2))
def test_order_and_repeats_change_nothing(arrivals):
    party = started(*[Expect("a", [1, 2], 2)] * 3)
    for sender, serial in arrivals:
        deliver(party, sender, bytes([sender, serial]), serial=serial)
    assert party.result == [{1: bytes([1, n]), 2: bytes([2, n])} for n in range(3)]


def test_a_late_message_is_not_taken_for_the_next():
    party = started(Expect("a", [1], 9, at_least=0), Expect("a", [1], 9))
    party.time_out()
    list(party.run())
    deliver(party, 1, b"late")
    deliver(party, 1, b"next", serial=1)
    assert party.result == [{}, {1: b"next"}]


def test_long_and_refused_bodies_count_as_dropouts():
    folded = []

    def fold(sender, body):
        if body == b"no":
            raise ProtocolError("it says no")
        folded.append(sender)

    party = started(Expect("a", [1, 2, 3], 2, at_least=1, fold=fold))
    for sender, body in ((1, b"long"), (2, b"no"), (3, b"ok")):
        deliver(party, sender, body)
    assert (party.result, folded) == ([{3: b""}], [3])


def test_an_abort_names_the_step_and_the_cause():
    with pytest.raises(ProtocolError, match=r"step 'a'.*party 1 had already finished"):
        run_together({0: listen(Expect("a", [1], 1)), 1: listen()})
    with pytest.raises(ProtocolError, match="party 1 did not answer in time"):
        run_together({0: listen(Expect("a", [1], 1)), 1: listen(Expect("a", [0], 1))})


def test_early_messages_are_bounded(monkeypatch):
    monkeypatch.setattr(party_module, "MAX_EARLY_BYTES", 4000)
    party = started(Expect("a", [1], 1))
    deliver(party, 1, bytes(2000), step="b")
    with pytest.raises(ProtocolError, match="too much ahead of time"):
        deliver(party, 1, bytes(2000), step="c")
