"""Under privacy, tells a mistake in the app from a failure that may hang on its data.

Zeros would hide wrong keys or shapes until the whole budget had gone on noise. So the first update
of a run decides: if it has those, the client refuses that round and the rest of the run.
"""

from flwr.app import ConfigRecord, Context, Message

from falkor_torch.encoding import Layout, StateDict
from falkor_torch.flower import messages

WAS_WRONG = (
    "its first update of this run had other keys or shapes than the model; see that node's own "
    "log, mend the app, and start a new run"
)


class FirstUpdate:
    """What `context.state` keeps of it, as each message gets a new process."""

    def __init__(self, instruction: Message, context: Context, layout: Layout) -> None:
        self._context = context
        self._run = str(context.run_id)  # the next run of a series may have mended the app
        kept = context.state.config_records.get(messages.RECORD, ConfigRecord())
        self._fitted = kept.get(self._run)
        self._shapes = {name: shape for name, shape, _ in layout.entries}
        # Otherwise the mistake is the job's, and a refusal would show that the app did not raise.
        self._is_job_for_the_model = [self._shapes] == [
            {name: tuple(array.shape) for name, array in record.items()}
            for record in instruction.content.array_records.values()
        ]

    def note(self, update: StateDict) -> None:
        """Take in an update. An empty one may only mean that the client has no data."""
        if self._fitted is None and update and self._is_job_for_the_model:
            self._fitted = self._shapes == {name: each.shape for name, each in update.items()}
        if self._fitted is not None:
            self._context.state[messages.RECORD] = ConfigRecord({self._run: self._fitted})

    @property
    def was_wrong(self) -> bool:
        """Whether it had other keys or shapes than the model."""
        return self._fitted is False
