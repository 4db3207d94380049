"""A tree of funnels' state machines, driven through crashes, cuts, full disks and late messages."""

import contextlib
import functools
import random
from collections import Counter, defaultdict, deque

import pytest
import torch

import falkor_torch as ft
from falkor_torch.aggregation.client_set import ClientSet
from falkor_torch.network.refusals import GoneError
from falkor_torch.services.funnel.events import Abstained, Counted, Opened
from falkor_torch.services.funnel.state import FunnelState
from falkor_torch.services.messages import Heartbeat, Node, Phase, Places, Plan

ROOT, INNER, LEFT, RIGHT = (name.ljust(16).encode() for name in ("root", "inner", "left", "right"))
PARENTS = {INNER: ROOT, LEFT: INNER, RIGHT: ROOT}
NODES = [Node(id=child, parent=parent, address="a:1") for child, parent in PARENTS.items()]
CLIENTS = [bytes([number]) * 16 for number in range(1, 9)]
SERVERS = [ft.Identity.generate().public for _ in range(2)]


@functools.cache
def job_of(max_clients):
    return ft.Job({"w": torch.zeros(1)}, SERVERS, min_clients=2, max_clients=max_clients)


class Tree:
    """Each funnel's disk is a list of events. A message is a function, and may get lost."""

    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.job = job_of(self.chance.choice([4, 8]))
        self.now, self.is_calm = 0.0, False
        self.disks, self.states, self.polls = defaultdict(list), {}, defaultdict(deque)
        self.messages = []
        self.sent, self.acknowledged, self.given_up = (defaultdict(set) for _ in range(3))
        self.sealed, self.seen = {}, Counter()
        for funnel in (ROOT, *PARENTS):
            self.restart(funnel)

    def restart(self, funnel):
        old, options = self.states.get(funnel), {"patience": 6, "clock": lambda: self.now}
        new = FunnelState(self.job, funnel, self.disks[funnel], is_root=funnel == ROOT, **options)
        assert old is None or (new.plan, new.members) == (old.plan, old.members)
        self.states[funnel] = new
        self.polls[funnel].clear()

    def commit(self, funnel, events):
        """The disk may refuse, and the process may die between the disk and the reply."""
        fate = 1 if self.is_calm or not events else self.chance.random()
        if fate < 0.03:
            raise ft.StoreError("the disk is full")
        self.disks[funnel] += events
        for event in events:
            self.states[funnel].apply(event)
        if fate < 0.06:
            self.restart(funnel)
            raise ft.NetworkError("it crashed")

    def send(self, deliver):
        self.messages.append(deliver)

    def reply(self, funnel, deliver):
        """A reply dies with the process that asked."""
        asker = self.states[funnel]
        return lambda *news: self.send(lambda: self.states[funnel] is asker and deliver(*news))

    def open_round(self):
        number = self.states[ROOT].plan.number + 1
        plan = Plan(
            number=number,
            token=bytes([number]),
            tickets=[bytes(16)] * 2,
            admitted=ClientSet.of(CLIENTS).packed,
            nodes=NODES,
            count=self.job.max_clients,
        )
        self.commit(ROOT, self.states[ROOT].open(plan))

    def poll(self, child):
        if (parent := self.states[PARENTS[child]]).is_current:
            self.polls[child].append((parent.status(), parent.plan))

    def take_news(self, child):
        if self.polls[child]:
            state, (status, plan) = self.states[child], self.polls[child].popleft()
            self.commit(child, state.follow(status))
            if state.should_join(status):
                self.commit(child, state.join(plan))
                self.commit(child, state.follow(status))

    def heartbeat(self, child):
        state, sent_at = self.states[child], self.now
        counts = {
            "number": state.plan.number,
            "clients": state.clients,
            "abstained": state.abstained,
        }
        report = Heartbeat(token=child, nodes=(), is_open=state.is_open, **counts)
        taken = self.reply(child, lambda: state.note_report_taken(sent_at))
        self.send(lambda: (self.states[PARENTS[child]].hear_report(child, report), taken()))

    def ask_places(self, leaf):
        state, number = self.states[leaf], self.states[leaf].plan.number
        wanted = state.ask_places(len(state.members) + self.chance.randrange(3))
        answer = self.reply(leaf, lambda reply: state.hear_places(number, reply))

        def allot():
            events, reply = self.states[ROOT].allot(number, leaf, wanted)
            self.commit(ROOT, events)
            answer(reply)

        self.send(allot)

    def upload(self, leaf):
        """A few requests that share a commit, with retries and second uploads among them."""
        plan, group = self.states[ROOT].plan, []
        for client in self.chance.choices(CLIENTS, k=self.chance.randint(1, 4)):
            nonce = bytes([self.chance.choice([0, 0, 0, 1])]) * 16
            if self.chance.random() < 0.05:
                group.append((plan.number, Abstained(client, b"a" * 16)))
            else:
                group.append((plan.number, Counted(None, client + nonce)))
                self.sent[plan.number].add(client + nonce)

        def arrive():
            events, refusals = self.states[leaf].admit(group)
            self.commit(leaf, events)
            for (number, event), refusal in zip(group, refusals, strict=True):
                self.seen["no place"] += "every place" in str(refusal)
                if refusal is None and isinstance(event, Counted):
                    self.acknowledged[number].add((leaf, event.members))

        self.send(arrive)

    def fix_sum(self, funnel):
        state = self.states[funnel]
        was_fixed, events = state.is_fixed, state.fix_sum()
        if state.is_fixed and not was_fixed:
            self.given_up[state.plan.number] |= state.owing
        self.commit(funnel, events)

    def hand_in(self, child):
        state, parent = self.states[child], PARENTS[child]
        if state.is_fixed and state.is_in(state.plan.number, Phase.CLOSING):
            arrival = state.plan.number, Counted(child, self.words_of(child))

            def arrive():
                events, (refusal,) = self.states[parent].admit([arrival])
                assert refusal is None or isinstance(refusal, GoneError | ft.NetworkError), refusal
                self.commit(parent, events)

            self.send(arrive)

    def words_of(self, funnel):
        """Return the uploads whose words a disk holds, as often as it holds them."""
        disk = self.disks[funnel]
        start = max(index for index, event in enumerate(disk) if isinstance(event, Opened))
        return b"".join(event.members for event in disk[start:] if isinstance(event, Counted))

    def root_does(self, decision, *arguments):
        root = self.states[ROOT]
        self.commit(ROOT, getattr(root, decision)(root.plan.number, *arguments))

    def deliver(self):
        if self.messages:  # mostly the latest, and now and then one from long ago
            late = self.chance.random() < 0.2
            self.messages.pop(self.chance.randrange(len(self.messages)) if late else -1)()

    def cut(self):
        self.messages = [each for each in self.messages if self.chance.random() < 0.7]

    def wait(self):
        self.now += 0.25

    def do(self, action, *arguments):
        with contextlib.suppress(ft.FalkorError):
            action(*arguments)
        self.check()

    def storm(self):
        children, leaves, everyone = [*PARENTS], [LEFT, RIGHT], [ROOT, *PARENTS]
        weight_of = {
            (self.deliver, ()): 90,
            (self.wait, ()): 10,
            (self.open_round, ()): 3,
            (self.cut, ()): 1,
            (self.root_does, ("close",)): 0.4,
            (self.root_does, ("publish", b"")): 1,
            (self.root_does, ("fail", "cancelled")): 0.05,
        }
        for action, funnels, weight in [
            (self.poll, children, 3),
            (self.take_news, children, 5),
            (self.heartbeat, children, 4),
            (self.hand_in, children, 2),
            (self.ask_places, leaves, 3),
            (self.upload, leaves, 4),
            (self.fix_sum, everyone, 4),
            (self.restart, everyone, 0.2),
        ]:
            weight_of |= {(action, (funnel,)): weight for funnel in funnels}
        for action, arguments in self.chance.choices([*weight_of], weight_of.values(), k=2500):
            self.do(action, *arguments)

    def calm(self):
        self.is_calm = True
        self.do(self.root_does, "close")
        for _ in range(6):
            for child in PARENTS:
                self.do(self.poll, child)
                while self.polls[child]:
                    self.do(self.take_news, child)
                for action in (self.heartbeat, self.fix_sum, self.hand_in):
                    self.do(action, child)
            while self.messages:
                self.do(self.deliver)
            self.do(self.fix_sum, ROOT)
        self.do(self.root_does, "publish", b"")

    def check(self):
        root = self.states[ROOT]
        if root.phase not in {Phase.SEALED, Phase.DONE}:
            return
        number, words = root.plan.number, self.words_of(ROOT)
        uploads = [words[at : at + 32] for at in range(0, len(words), 32)]
        assert self.sealed.setdefault(number, words) == words
        assert b"".join(sorted(uploads)) == root.cohort().members
        assert self.job.min_clients <= len(uploads) <= self.job.max_clients
        assert set(uploads) <= self.sent[number]

    def check_nothing_acknowledged_is_lost(self):
        for number, words in self.sealed.items():
            for leaf, upload in self.acknowledged[number]:
                is_cut_off = bool({leaf, PARENTS[leaf]} & self.given_up[number])
                self.seen["cut off" if is_cut_off else "counted"] += 1
                assert is_cut_off or upload in words


@pytest.mark.parametrize("first_seed", range(0, 120, 40))
def test_a_sealed_sum_has_each_acknowledged_upload_once(first_seed):
    seen = Counter()
    for seed in range(first_seed, first_seed + 40):
        tree = Tree(seed)
        tree.storm()
        tree.calm()
        assert not tree.states[ROOT].phase.is_running, seed
        tree.check_nothing_acknowledged_is_lost()
        seen += tree.seen
    assert min(seen["counted"], seen["no place"]) > 100, seen


def test_a_silent_child_is_given_up_only_after_the_patience():
    tree = Tree(0)
    tree.is_calm = True
    tree.open_round()
    tree.root_does("close")
    root = tree.states[ROOT]
    tree.now += 1000  # a stall of the root's own
    for tick in range(100):
        if tick == 20:
            root.children.stir(RIGHT)
        tree.fix_sum(ROOT)
        if root.is_fixed:
            break
        tree.wait()
    assert (tick, root.phase) == (20 + 4 * (1 + 6) + 1, Phase.FAILED)


def test_a_delayed_request_for_places_undoes_no_later_one():
    tree = Tree(0)
    tree.is_calm, tree.job = True, job_of(5)
    tree.restart(ROOT)
    tree.open_round()
    given = []
    for leaf, serial, count in [
        (LEFT, 0, 4),
        (LEFT, 0, 1),
        (RIGHT, 0, 3),
        (LEFT, 1, 2),
        (RIGHT, 1, 4),
    ]:
        events, reply = tree.states[ROOT].allot(0, leaf, Places(serial=serial, count=count))
        tree.commit(ROOT, events)
        given.append(reply.count)
    assert given == [4, None, 1, 2, 3]
