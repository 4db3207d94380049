"""Wherever an app lists the mod, none of its functions replies in the clear."""

import pytest
from flwr.app import Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from falkor_torch.flower import falkor_mod
from tests.flower.federation import Federation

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


def test_a_helper_does_not_answer_what_an_earlier_mod_has_refused(tmp_path):
    def veto(message, context, call_next):
        if "cohort" in message.content["falkor"]:
            raise PermissionError("not on Sundays")
        return call_next(message, context)

    failure = Federation(tmp_path, mods=[veto, falkor_mod]).fail()
    assert "gave no share" in failure
    assert "Sundays" not in failure
