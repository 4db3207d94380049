"""The ServerApp's side: what it wraps, whom it samples, and rounds that cannot finish."""

import re
import weakref

import pytest
import torch
from flwr.app import ConfigRecord, Message, MetricRecord
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as flower

import falkor_torch as ft
from falkor_torch.flower import FalkorStrategy, messages, to_record, to_state_dict
from testbed.flower_nodes import Nodes
from tests.aggregation.federation import vector
from tests.flower.federation import Federation, never, sending
from tests.tools import ROOT


class Watching(flower.FedAvg):
    def aggregate_train(self, server_round, replies):
        self.replies = replies
        return super().aggregate_train(server_round, replies)


class WorstCase(flower.FedAvg):
    def aggregate_evaluate(self, server_round, replies):
        return max(reply.content["metrics"]["loss"] for reply in replies)


def total_errors(records, key):
    return MetricRecord(
        {"errors": sum(r["metrics"]["errors"] * r["metrics"][key] for r in records)}
    )


class OwnMedian(flower.FedMedian):
    pass


@pytest.mark.parametrize(
    "inner",
    [
        flower.FedMedian(),
        flower.Krum(),
        flower.MultiKrum(),
        flower.Bulyan(),
        flower.FedTrimmedAvg(),
        flower.QFedAvg(0.1),
        flower.FedXgbBagging(),
        flower.DifferentialPrivacyServerSideFixedClipping(flower.FedAvg(), 1, 1, 3),
        OwnMedian(),
    ],
    ids=lambda inner: type(inner).__name__,
)
def test_a_strategy_that_needs_single_updates_is_refused(inner):
    with pytest.raises(ft.ArgumentError, match=f"{type(inner).__name__} needs each client's own"):
        FalkorStrategy(inner, min_clients=2, mean_only=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": legacy.FedAvg()}, "from flwr.serverapp.strategy"),
        ({"strategy": Watching()}, "pass mean_only=True"),
        ({"strategy": WorstCase()}, "own aggregate_evaluate"),
        ({"strategy": flower.FedAvg(train_metrics_aggr_fn=total_errors)}, "own train_metrics_aggr"),
        ({"strategy": flower.FedAdam(evaluate_metrics_aggr_fn=total_errors)}, "would be a mean"),
        ({"min_clients": 1}, "min_clients must be"),
        ({"encoding": 24}, "encoding must be"),
        ({"updates": "deltas"}, "updates must be"),
        ({"helpers": 0}, "helpers must be"),
        ({"helper_timeout": float("nan")}, "helper_timeout must be"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ft.ArgumentError, match=message):
        FalkorStrategy(**{"strategy": flower.FedAvg(), "min_clients": 2, **options})


def test_the_inner_strategy_gets_one_reply_with_the_total_weight(tmp_path):
    federation, inner = sending(tmp_path, [vector(1), vector(5)], [30, 10]), Watching()
    federation.train(inner=inner, mean_only=True)
    (reply,) = inner.replies
    assert to_state_dict(reply.content["arrays"]) == vector(2)
    assert dict(reply.content["metrics"]) == {"num-examples": 40}


def test_a_metrics_function_that_needs_only_the_mean(tmp_path):
    federation = sending(tmp_path, [vector(1)] * 2, [30, 10], [{"errors": 0.5}, {"errors": 0.25}])
    federation.train(inner=flower.FedAvg(train_metrics_aggr_fn=total_errors), mean_only=True)
    assert federation.result.train_metrics_clientapp[1]["errors"] == 17.5


def test_a_round_is_one_message_to_each_node_and_helpers_are_not_sampled(tmp_path):
    federation = Federation(tmp_path, clients=4)
    federation.train(rounds=3, inner=flower.FedAvg(fraction_train=0.5, fraction_evaluate=0))
    steps = [(m.content["falkor"]["step"], m.metadata.dst_node_id) for m, _ in federation.exchanges]
    later = [(step, node in federation.helpers) for step, node in steps if step != "introduction"]
    assert later == [("ticket", True)] * 2 + ([("upload", False)] * 2 + [("share", True)] * 2) * 3
    assert len(steps) == len(later) + 6


def test_the_inner_strategy_sees_all_that_flower_knows_of_the_clients(tmp_path):
    class Choosy(flower.FedAvg):
        def configure_train(self, number, arrays, config, grid):
            self.seen = {node.node_id: node.status for node in grid.get_nodes()}
            return []

    federation, inner = Federation(tmp_path), Choosy(fraction_evaluate=0)
    federation.train(inner=inner)
    assert inner.seen == dict.fromkeys(federation.clients, "online")


def test_replies_are_added_as_they_arrive(tmp_path):
    alive, most = weakref.WeakSet(), []

    class Counting(Federation):
        def answer(self, message):
            reply = Nodes.answer(self, message)
            if message.content["falkor"]["step"] == "upload":
                alive.add(reply)
                most.append(len(alive))
            return reply

    model = {"w": torch.zeros(2**22, dtype=torch.int8)}
    assert Counting(tmp_path, clients=5, helpers=1).train(model)["w"].eq(2).all()
    assert most == [1] * 5


def test_each_run_is_a_new_job_on_the_same_stores(tmp_path):
    federation = Federation(tmp_path)
    federation.train()
    assert federation.strategy.start(federation, to_record(vector(5)), 1).arrays["w"].numpy() == 6
    assert len({m.content["falkor"].get("job") for m, _ in federation.exchanges} - {None}) == 2


def test_clients_may_join_late_or_stay_silent(tmp_path):
    federation = Federation(tmp_path, clients=4)
    late = federation.config(federation.clients[3])
    federation.state.delete_node("owner", federation.clients[3])
    strategy = FalkorStrategy(flower.FedAvg(fraction_evaluate=0), min_clients=2, helpers=2)

    def change(number, arrays):
        if number == 1:
            federation.connect(late)
            federation.silent.add(federation.clients[0])

    result = strategy.start(federation, to_record(vector(0)), 2, 0.1, evaluate_fn=change)
    assert result.arrays["w"].numpy() == 1 + 2


def test_a_loop_of_the_users_own(tmp_path):
    grid, strategy = Federation(tmp_path), FalkorStrategy(flower.FedAvg(), min_clients=3, helpers=2)
    sent = strategy.configure_train(0, to_record(vector(0)), ConfigRecord(), grid)
    replies = list(grid.send_and_receive(sent))
    assert strategy.aggregate_train(0, replies + replies)[0]["w"].numpy() == 1


def test_a_failed_round_leaves_the_model_and_is_not_evaluated(tmp_path, caplog):
    def train(index, model, config):
        weight = -1 if (index, config["server-round"]) == (0, 2) else 1
        return {"w": model["w"] + 1}, {"num-examples": weight}

    federation = Federation(tmp_path, train)
    assert federation.train(rounds=3, inner=flower.FedAvg(), min_clients=3) == vector(2)
    assert list(federation.result.evaluate_metrics_clientapp) == [1, 3]
    assert re.search(
        "round 2 failed, and the model is unchanged: only 2 clients sent an update, and "
        "min_clients is 3; .* was left out",
        caplog.text,
    )


@pytest.mark.parametrize(
    ("floor", "min_clients", "cause"),
    [(2, 3, "and min_clients is 3"), (3, 2, "and the falkor-min-clients of the helper")],
)
def test_nobody_trains_for_a_round_that_is_too_small(tmp_path, floor, min_clients, cause):
    federation = Federation(tmp_path, never, clients=4, floor=floor)
    inner = flower.FedAvg(fraction_train=0.5)
    failure = federation.fail(rounds=3, inner=inner, min_clients=min_clients)
    assert re.search(f"only 2 clients were sampled, {cause}.*min_train_nodes", failure)
    assert list(federation.strategy.failures) == [1, 2, 3]
    assert not federation.requests("upload")


@pytest.mark.parametrize(("floor", "min_clients"), [(2, 3), (3, 2)])
def test_nobody_trains_if_no_evaluation_could_finish(tmp_path, floor, min_clients):
    federation = Federation(tmp_path, never, clients=4, floor=floor)
    with pytest.raises(ft.ArgumentError, match=r"samples 2 of 4 .* min_evaluate_nodes=3"):
        federation.train(inner=flower.FedAvg(fraction_evaluate=0.5), min_clients=min_clients)


def test_a_run_whose_evaluations_all_fail_warns_and_keeps_its_model(tmp_path):
    federation = Federation(tmp_path, clients=6)
    for node in federation.clients[3:]:  # which might have connected later
        federation.state.delete_node("owner", node)
    with pytest.warns(RuntimeWarning, match="every evaluation of the run failed.*were sampled"):
        model = federation.train(None, 2, flower.FedAvg(fraction_evaluate=0.5), min_clients=3)
    assert model == vector(2)
    assert list(federation.strategy.evaluation_failures) == [1, 2]
    assert not federation.strategy.failures


def test_the_strategy_records_who_was_left_out(tmp_path):
    federation = sending(tmp_path, [vector(1)] * 5, [1, 1, 0, -1, 1])
    *_, abstaining, failing, silent = federation.clients
    federation.silent.add(silent)
    strategy = FalkorStrategy(flower.FedAvg(), min_clients=2, helpers=2)
    strategy.start(federation, to_record(vector(0)), 1, 0.05)
    assert strategy.left_out[1] == {
        abstaining: "it abstained, with a weight of 0",
        failing: "its update failed; the cause is in that node's own log",
        silent: "it did not reply",
    }
    assert strategy.evaluation_left_out == {1: {silent: "it did not reply"}}


def test_a_run_that_only_evaluates(tmp_path):
    federation = Federation(tmp_path, never)
    federation.train(inner=flower.FedAvg(fraction_train=0))
    assert federation.result.evaluate_metrics_clientapp[1]["accuracy"] == pytest.approx(1 / 6)
    assert "were sampled" in federation.fail(inner=flower.FedAvg(fraction_train=0), min_clients=4)


def test_a_lost_helper_fails_rounds_until_it_is_back(tmp_path):
    federation, models = Federation(tmp_path), []
    lost = federation.helpers[1]

    def lose_and_restart(number, arrays):
        models.append(arrays["w"].numpy().item())
        if number == 1:
            federation.silent.add(lost)
        if number == 3:
            federation.connect(federation.config(lost))

    federation.train(rounds=4, between=lose_and_restart, helper_timeout=0.2)
    assert models == [0, 1, 1, 1, 2]
    assert (
        f"the helper on node {lost} gave no share within 0.2 s" in federation.strategy.failures[2]
    )
    assert "only 1 of 2 helper nodes answered" in federation.strategy.failures[3]


def test_an_app_without_the_mod_is_sent_no_model(tmp_path):
    federation = Federation(tmp_path, mods=[])
    assert "only 0 of 2 helper nodes" in federation.fail(inner=flower.FedAvg(), helper_timeout=0.05)
    assert not any(asked.content.array_records for asked, _ in federation.exchanges)


def cut_words(content):
    content["falkor.words"]["0"].data = content["falkor.words"]["0"].data[:-3]


@pytest.mark.parametrize(
    "damage",
    [
        cut_words,
        lambda content: content.pop("falkor.words"),
        lambda content: content.pop("falkor"),
        lambda content: content["falkor.words"].update({"1": content["falkor.words"]["0"]}),
        lambda content: content["falkor"].update(version=1),
        lambda content: content["falkor"].update(vector=b"FLKR"),
        lambda content: content["falkor"].update(enrolments=[1, 2, 3]),
        lambda content: content["falkor"]["enrolments"].append(b""),
        lambda content: content["falkor"]["enrolments"].reverse(),
    ],
)
def test_a_malformed_reply_costs_only_its_client(tmp_path, damage):
    def damaging(message, context, call_next):
        reply: Message = call_next(message, context)
        if context.node_config.get("partition-id") == 0 and "vector" in reply.content["falkor"]:
            damage(reply.content)
        return reply

    assert Federation(tmp_path).intercept(damaging).train()["w"] == 1.5


def test_a_flipped_bit_fails_the_round(tmp_path):
    def flipping(message, context, call_next):
        reply = call_next(message, context)
        if "cohort" in message.content.get("falkor", {}):
            share = messages.vector(reply, ft.Share)
            share.words[0] += 1
            reply.content = messages.content_with(share, roster=b"", ticket=b"")
        return reply

    assert "failed its check" in Federation(tmp_path).intercept(flipping).fail()


def test_the_code_in_the_docs_runs(tmp_path):
    code = re.findall(r"```python\n(.*?)```", (ROOT / "docs/flower.md").read_text(), re.DOTALL)
    exec("\n".join(code), names := {})
    federation = Federation(tmp_path)
    federation.app = names["app"]
    assert names["strategy"].start(federation, to_record(vector(4)), 1).arrays["w"].numpy() == 4
    assert names["strategy"].start(federation, to_record(vector(4)), 1).evaluate_metrics_clientapp
    federation.set_on_clients(epsilon=8, delta=1e-5)
    assert names["private"].start(federation, to_record(vector(4)), 1).arrays["w"].numpy() != 4
