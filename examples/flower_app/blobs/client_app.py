"""What each SuperNode runs."""

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from blobs.task import accuracy, fit, load_data, new_model
from falkor_torch.flower import falkor_mod

app = ClientApp(mods=[falkor_mod])


@app.train()
def train(message: Message, context: Context) -> Message:
    """Train the global model on this node's data."""
    server_round = message.content.config_records["config"]["server-round"]
    if server_round == context.node_config.get("drop-in-round"):
        raise ConnectionError("this client drops out")
    model = new_model()
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    points, labels = load_data(int(context.node_config["partition-id"]))
    metrics = MetricRecord({"loss": fit(model, points, labels), "num-examples": len(labels)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    """Test the global model on this node's data."""
    model = new_model()
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    points, labels = load_data(int(context.node_config["partition-id"]))
    metrics = MetricRecord(
        {"accuracy": accuracy(model, points, labels), "num-examples": len(labels)}
    )
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
