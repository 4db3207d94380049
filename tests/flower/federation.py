"""Flower apps on Flower's own link state, whose clients send what a test tells them to."""

import pytest
import torch
from flwr.app import Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

import falkor_torch as ft
from falkor_torch.flower import FalkorStrategy, falkor_mod, to_record, to_state_dict
from testbed.flower_nodes import Nodes, node_configs
from tests.aggregation.federation import vector


def client_app(train, mods):
    """`train(partition, model, config)` returns a state_dict and metrics."""
    app = ClientApp(mods=mods)

    @app.train()
    def _(message, context):
        model, config = to_state_dict(message.content["arrays"]), message.content["config"]
        update, metrics = train(context.node_config["partition-id"], model, config)
        content = RecordDict({"arrays": to_record(update), "metrics": MetricRecord(metrics)})
        return Message(content, reply_to=message)

    @app.evaluate()
    def _(message, context):
        index = context.node_config["partition-id"]
        metrics = MetricRecord({"accuracy": index / 8, "num-examples": index + 1})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    return app


def count_up(index, model, config):
    return {"w": model["w"] + index}, {"num-examples": 1}


def never(*_):
    pytest.fail("it ran")


class Federation(Nodes):
    """It keeps every reply, as whoever runs the SuperLink could."""

    def __init__(self, folder, train=count_up, clients=3, helpers=2, mods=(falkor_mod,), floor=2):
        super().__init__(client_app(train, list(mods)), [])
        configs = node_configs(folder, clients, helpers, floor)
        self.clients, self.helpers = ([self.connect(each) for each in group] for group in configs)
        self.exchanges = []

    def answer(self, message):
        self.exchanges.append((message, super().answer(message)))
        return self.exchanges[-1][1]

    def intercept(self, mod):
        """Put a mod between the link and the app."""
        app = self.app
        self.app = lambda message, context: mod(message, context, app)
        return self

    def config(self, node):
        return self.contexts[node].node_config

    def set_on_clients(self, **settings):
        for node in self.clients:
            self.config(node).update(
                {f"falkor-{k.replace('_', '-')}": v for k, v in settings.items()}
            )

    def requests(self, step):
        return [asked for asked, _ in self.exchanges if asked.content["falkor"]["step"] == step]

    def uploads(self):
        """Return the last reply of each client to a request for its update."""
        found = {m.metadata.dst_node_id: r for m, r in self.exchanges if m.content.array_records}
        return [found[node] for node in self.clients]

    def fail(self, *arguments, **options):
        with pytest.raises(ft.ProtocolError, match="every round of the run failed") as raised:
            self.train(*arguments, **options)
        return str(raised.value)

    def train(self, model=None, rounds=1, inner=None, between=None, **options):
        options = {"min_clients": 2, "helpers": len(self.helpers), "helper_timeout": 20, **options}
        self.strategy = FalkorStrategy(inner or FedAvg(fraction_evaluate=0), **options)
        self.result = self.strategy.start(
            self, to_record(model or vector(0)), rounds, timeout=20, evaluate_fn=between
        )
        return to_state_dict(self.result.arrays)


def sending(folder, updates, weights=None, metrics=None):
    def train(index, model, config):
        weight = weights[index] if weights else 1
        return updates[index], {"num-examples": weight, **(metrics[index] if metrics else {})}

    return Federation(folder, train, len(updates))


def mean_of(folder, updates, /, weights=None, **options):
    template = {name: torch.zeros_like(tensor) for name, tensor in updates[0].items()}
    federation = sending(folder, updates, weights)
    mean = federation.train(template, **options)
    assert not federation.strategy.failures
    return mean
