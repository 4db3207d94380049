"""Wherever an app lists the mod, none of its functions replies in the clear."""

import functools

import pytest
from flwr.app import Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from falkor_torch.flower import falkor_mod
from tests.flower.federation import Federation, never

TYPES = ["evaluate", "query.count", "train", "query", "train.tune"]


def report(message, context):
    index = context.node_config["partition-id"]
    metrics = MetricRecord({"num-examples": index + 1, "loss": index})
    return Message(RecordDict({**message.content.array_records, "m": metrics}), reply_to=message)


def app_with_mod_on(*places):
    def mods(place):
        return [falkor_mod] if place in places else None

    app = ClientApp(mods=mods("app"))
    for message_type in TYPES:
        category, *action = message_type.split(".")
        getattr(app, category)(*action, mods=mods(message_type))(report)
    return app


def ask_plainly(federation, message_type):
    return federation.answer(Message(RecordDict(), federation.clients[0], message_type))


@pytest.mark.parametrize("places", [["app"], ["train"], ["train", "evaluate"], ["app", "train"]])
def test_one_line_covers_every_function(tmp_path, places):
    federation = Federation(tmp_path)
    federation.app = app_with_mod_on(*places)
    federation.train(inner=FedAvg())
    assert federation.result.evaluate_metrics_clientapp[1]["loss"] == pytest.approx(8 / 6)
    assert not any(reply.content.metric_records for _, reply in federation.exchanges)
    for message_type in TYPES:
        assert "sends only masked updates" in ask_plainly(federation, message_type).error.reason


def test_an_app_that_does_not_list_the_mod_is_left_alone(tmp_path):
    federation = Federation(tmp_path)
    federation.app = app_with_mod_on()
    assert ask_plainly(federation, "evaluate").content["m"]["num-examples"] == 1
    assert "No query function" in ask_plainly(federation, "query.other").error.reason


@pytest.mark.parametrize("at_the_end", [False, True])
def test_an_error_in_the_lifespan_stays_on_its_node(tmp_path, caplog, at_the_end):
    federation = Federation(tmp_path)

    @federation.app.lifespan()
    def _(context):
        is_sound = context.node_config.get("partition-id") != 0
        if is_sound or at_the_end:
            yield
        if not is_sound:
            raise ValueError("a bad record of Mr Smith")

    assert federation.train()["w"] == 1.5
    assert "Mr Smith" in caplog.text
    (reason,) = [reply.error.reason for _, reply in federation.exchanges if reply.has_error()]
    assert reason == "its update failed; the cause is in that node's own log"


@pytest.mark.parametrize("mod", [falkor_mod, functools.partial(falkor_mod)])
def test_a_mod_of_the_app_runs_inside_that_of_a_function(tmp_path, mod):
    def count_rows(message, context, call_next):
        reply = call_next(message, context)
        reply.content["stats"] = MetricRecord({"rows": 617})
        return reply

    federation = Federation(tmp_path)
    federation.app = ClientApp(mods=[count_rows])
    federation.app.train(mods=[mod])(report)
    federation.app.evaluate()(report)
    federation.train(inner=FedAvg())
    assert federation.result.evaluate_metrics_clientapp[1]["loss"] == pytest.approx(8 / 6)
    assert not any(reply.content.metric_records for _, reply in federation.exchanges)


def test_a_mod_that_cannot_cover_the_app_refuses(tmp_path):
    federation = Federation(tmp_path, never, mods=[lambda *arguments: falkor_mod(*arguments)])
    assert "list it itself" in federation.fail(inner=FedAvg(), helper_timeout=0.05)
    assert all(reply.has_error() for _, reply in federation.exchanges)


def test_an_app_with_no_function_for_training(tmp_path):
    federation = Federation(tmp_path)
    federation.app = ClientApp(mods=[falkor_mod])
    federation.app.evaluate()(report)
    federation.train(inner=FedAvg(fraction_train=0))
    assert federation.result.evaluate_metrics_clientapp[1]["loss"] == pytest.approx(8 / 6)
