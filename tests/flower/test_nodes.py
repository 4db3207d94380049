"""What clients and helpers refuse, whatever the ServerApp asks."""

import math
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp.strategy import FedAvg
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import falkor_torch as ft
from falkor_torch.flower import FalkorStrategy, falkor_mod, messages, to_record, to_state_dict
from falkor_torch.flower.node_config import read_node_config
from tests.aggregation.federation import vector
from tests.flower.federation import Federation, never, sending


def last_request(federation, node):
    return [asked for asked, _ in federation.exchanges if asked.metadata.dst_node_id == node][-1]


def test_a_plain_strategy_gets_a_refusal_and_no_update(tmp_path):
    federation = Federation(tmp_path, never, helpers=0)
    assert not FedAvg().start(federation, to_record(vector(0)), 1).arrays
    assert len(federation.exchanges) == 6
    for _, reply in federation.exchanges:
        assert "only masked updates; wrap the ServerApp's strategy" in reply.error.reason


def test_a_reply_shows_no_value_weight_or_metric(tmp_path):
    def add_a_note(message, context, call_next):
        reply = call_next(message, context)
        reply.content["note"] = ConfigRecord({"hospital": "north"})
        return reply

    def train(*_):
        return vector(0, 0), {"num-examples": 600, "loss": 0.5}

    federation = Federation(tmp_path, train, mods=[falkor_mod, add_a_note])
    federation.train(vector(1, 1), inner=FedAvg())
    replies = [reply for asked, reply in federation.exchanges if asked.content.array_records]
    assert len(replies) == 6  # of training and evaluation
    for reply in replies:
        assert set(reply.content) == {"falkor", "falkor.words"}
        assert set(reply.content["falkor"]) == {"version", "vector", "enrolments"}
        assert messages.vector(reply, ft.Upload).words.abs().min() > 2**28


@pytest.mark.parametrize("value", [math.nan, math.inf, 1.25e20])
def test_a_value_that_cannot_be_sent_is_named_only_on_its_client(tmp_path, caplog, value):
    federation = sending(tmp_path, [vector(1), vector(value, dtype=torch.float64), vector(3)])
    assert federation.train(vector(0, dtype=torch.float64))["w"] == 2
    assert re.search(
        f"no update was sent: 'w' (holds|reaches) {re.escape(str(value))}", caplog.text
    )
    (reason,) = [reply.error.reason for _, reply in federation.exchanges if reply.has_error()]
    assert reason == "its update failed; the cause is in that node's own log"


@pytest.mark.parametrize("weight", [0.5, -1, [1], math.nan])
def test_a_bad_weight(tmp_path, caplog, weight):
    federation = sending(tmp_path, [vector(1), vector(9), vector(3)], [1, weight, 1])
    assert federation.train()["w"] == 2
    assert re.search("no update was sent: .*num-examples'? must be", caplog.text)


def test_a_client_refuses_servers_that_the_serverapp_chose(tmp_path):
    federation, other = Federation(tmp_path, never), ft.Identity.generate().public
    (tmp_path / "helper-1.pub").write_bytes(other.to_bytes())
    assert f"lack the helper {other.label}, which this client pins" in federation.fail()


def test_a_mistake_on_a_node_is_told_only_to_its_operator(tmp_path, caplog):
    federation = Federation(tmp_path, never)
    federation.set_on_clients(key="/patients/north.key")
    assert "see that node's own log" in federation.fail()
    assert "cannot read /patients/north.key" in caplog.text
    assert not any("north" in r.error.reason for _, r in federation.exchanges if r.has_error())


def test_a_client_that_is_shown_another_model_is_not_unmasked_with_the_rest(tmp_path, caplog):
    class Biased(FedAvg):
        def configure_train(self, *arguments):
            sent = super().configure_train(*arguments)
            sent[-1].content = sent[-1].content.copy()
            sent[-1].content["arrays"] = to_record(vector(1000))
            return sent

    assert Federation(tmp_path).train(inner=Biased(fraction_evaluate=0))["w"] < 2
    assert "may have been shown another model" in caplog.text


class OnlyTheFirstSteps(FedAvg):
    def configure_train(self, *arguments):
        sent = super().configure_train(*arguments)
        for place, each in enumerate(sent):
            each.content = each.content.copy()
            each.content["config"] = ConfigRecord({"steps": int(place == 0)})
        return sent


def test_a_config_may_differ_only_where_each_client_allows_it(tmp_path):
    federation = Federation(tmp_path, lambda *told: (vector(told[2]["steps"]), {"num-examples": 1}))
    failure = federation.fail(inner=OnlyTheFirstSteps(fraction_evaluate=0))
    assert "the config's 'steps' differs between clients" in failure
    federation.set_on_clients(own_config="seed, steps")
    assert federation.train(inner=OnlyTheFirstSteps(fraction_evaluate=0))["w"] == 1 / 3


@pytest.mark.parametrize(
    "change",
    [
        lambda message, _: message.content["config"].update(steps=0),
        lambda message, _: setattr(message.metadata, "message_type", "evaluate"),
        lambda _, context: context.run_config.update(steps=0),
        lambda _, context: setattr(context, "run_id", 7),
        lambda _, context: setattr(context, "series_id", 7),
        lambda message, _: setattr(message.metadata, "ttl", 9999),
        lambda message, _: message.content.update(skip=ConfigRecord()),
        lambda message, _: message.content.update(skip=ArrayRecord()),
        lambda message, _: message.content.update(arrays=message.content.pop("arrays")),
        lambda message, _: message.content["config"].update(lr=message.content["config"].pop("lr")),
        lambda message, _: message.content.update(
            config=MetricRecord(dict(message.content["config"]))
        ),
    ],
)
def test_a_client_that_is_quietly_told_otherwise_is_not_summed_with_the_rest(tmp_path, change):
    def on_the_way(message, context, call_next):
        if context.node_config.get("partition-id") == 0 and "config" in message.content:
            change(message, context)
        return call_next(message, context)

    def train(index, *_):
        return vector(index), {"num-examples": 1}

    federation = Federation(tmp_path, train).intercept(on_the_way)
    strategy = FalkorStrategy(FedAvg(fraction_evaluate=0), min_clients=2, helpers=2)
    result = strategy.start(federation, to_record(vector(0)), 1, 20, ConfigRecord({"lr": 1}))
    assert result.arrays["w"].numpy() == 1.5


def test_the_app_is_not_shown_what_differs_from_one_message_to_the_next(tmp_path):
    seen, ids = set(), []

    def on_the_way(message, context, call_next):
        ids.append(message.metadata.message_id)
        message.metadata.created_at -= 1000
        reply = call_next(message, context)
        assert reply.metadata.reply_to_message_id == message.metadata.message_id
        assert reply.metadata.dst_task_id == message.metadata.src_task_id is not None
        return reply

    def look(message, context, call_next):
        sent = message.metadata
        ids.append(sent.message_id)
        seen.add((sent.src_task_id, sent.dst_task_id, sent.created_at >= start))
        return call_next(message, context)

    start = time.time()
    assert Federation(tmp_path, mods=[look, falkor_mod]).intercept(on_the_way).train() == vector(1)
    assert seen == {(None, None, True)}
    assert len(set(ids)) == len(ids)


def test_an_earlier_mod_may_call_the_next_in_a_thread(tmp_path):
    def in_a_thread(message, context, call_next):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(call_next, message, context).result()

    assert Federation(tmp_path, mods=[in_a_thread, falkor_mod]).train() == vector(1)


def test_an_array_is_read_as_the_app_would_whatever_its_label():
    record = to_record(vector(2**40, dtype=torch.float64))
    record["w"].dtype = "bfloat16"
    assert to_state_dict(record)["w"].tolist() == [2**40]


def test_each_client_chooses_the_metric_that_weights_it(tmp_path):
    figures = [{"rare-cases": cases} for cases in (0, 1, 6)]
    federation = sending(tmp_path, [vector(1), vector(2), vector(9)], metrics=figures)
    inner = FedAvg(weighted_by_key="rare-cases", fraction_evaluate=0)
    assert "falkor-weight-key is 'num-examples'" in federation.fail(inner=inner)
    federation.set_on_clients(weight_key="rare-cases")
    assert federation.train(inner=inner) == vector(8)


def test_a_helper_keeps_its_own_floor(tmp_path):
    federation = sending(tmp_path, [vector(1), vector(1), vector(math.nan)])
    federation.config(federation.helpers[0])["falkor-min-clients"] = 3
    assert "2 clients, but this helper's falkor-min-clients is 3" in federation.fail()


def test_a_helper_keeps_its_own_roster(tmp_path, caplog):
    federation, roster = Federation(tmp_path), tmp_path / "roster-1"
    everyone = roster.read_text()

    def edit_roster(number, arrays):
        roster.write_text(everyone.split("\n", 1)[1] if number in {1, 2} else everyone)

    assert federation.train(rounds=5, between=edit_roster)["w"] == 1 + 0 + 1.5 + 1.5 + 1
    assert list(federation.strategy.failures) == [2]
    assert "is not on the roster of server" in federation.strategy.failures[2]
    assert "is not on the roster of the helper on node" in caplog.text


@pytest.mark.parametrize(
    ("role", "change", "message"),
    [
        ("clients", {"falkor-key": None}, "client's --node-config needs falkor-key"),
        ("clients", {"falkor-helpers": None}, "needs falkor-helpers"),
        ("clients", {"falkor-helpers": ""}, "falkor-helpers: cannot read"),
        ("clients", {"falkor-helpers": "helper-0.key"}, "falkor-helpers: helper-0.key: expected"),
        ("clients", {"falkor-key": "nowhere"}, "falkor-key: cannot read nowhere"),
        ("clients", {"falkor_min_clients": 3}, "has falkor_min_clients, but a client takes only"),
        ("clients", {"falkor-bound": 8}, "needs falkor-max-weight"),
        ("clients", {"falkor-bound": "8", "falkor-max-weight": 5}, "must be a number"),
        ("clients", {"falkor-max-weight": 5}, "the default encoding takes neither"),
        ("clients", {"falkor-epsilon": 8}, "needs both falkor-epsilon and falkor-delta"),
        ("clients", {"falkor-epsilon": 8, "falkor-delta": 2}, "delta must be"),
        ("helpers", {"falkor-store": None}, "helper's --node-config needs falkor-store"),
        ("helpers", {"falkor-store": "store.sqlite"}, "must be a full path"),
        ("helpers", {"falkor-store": "/no/folder/s"}, "there is no folder /no/folder"),
        ("helpers", {"falkor-roster": None}, "needs falkor-roster"),
        ("helpers", {"falkor-min-clients": 1}, "falkor-min-clients must be from 2"),
        ("helpers", {"falkor-min-clients": "3"}, "must be an integer"),
    ],
)
def test_a_mistake_in_the_node_config(tmp_path, monkeypatch, role, change, message):
    monkeypatch.chdir(tmp_path)
    federation = Federation(Path())
    config = federation.config(getattr(federation, role)[0]) | {"falkor-store": "/s"} | change
    if role == "clients":
        del config["falkor-store"]
    with pytest.raises(ft.ArgumentError, match=message):
        read_node_config({key: value for key, value in config.items() if value is not None})


@pytest.fixture
def after_a_round(tmp_path):
    federation = Federation(tmp_path, clients=2, helpers=1)
    federation.train()
    return federation


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    data=st.data(), junk=st.none() | st.binary() | st.text() | st.integers(-9, -1) | st.just([1])
)
def test_a_malformed_request_gets_a_refusal(after_a_round, data, junk):
    node = data.draw(st.sampled_from(range(3)).map([*after_a_round.contexts].__getitem__))
    content = last_request(after_a_round, node).content.copy()
    fields = dict(content["falkor"])
    fields[data.draw(st.sampled_from(sorted(fields)))] = junk
    content["falkor"] = ConfigRecord({k: v for k, v in fields.items() if v is not None})
    reply = after_a_round.app(Message(content, node, "train"), after_a_round.contexts[node])
    assert reply.has_error()
