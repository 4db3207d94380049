"""What a SuperNode answers when it is one of the job's servers."""

from flwr.app import Context, Message, RecordDict

from falkor_torch.aggregation import Cohort, Enrolment, Server
from falkor_torch.errors import ProtocolError
from falkor_torch.flower import binding, messages
from falkor_torch.flower.messages import Step
from falkor_torch.flower.node_config import HelperConfig


def answer(message: Message, context: Context, config: HelperConfig) -> RecordDict:
    """Both answers carry the roster, so that the funnel can leave out whom this node would."""
    step = messages.field(message, "step", str)
    if step == Step.INTRODUCTION:
        return messages.content(
            helper=config.identity.public.to_bytes(),
            roster=config.roster.packed,
            run_digest=binding.run_digest(context),
            min_clients=config.min_clients,
        )
    if step != Step.SHARE:
        raise ProtocolError(
            "this node is a helper and does not train; check FalkorStrategy(helpers=)"
        )
    job = messages.job(message)
    cohort = Cohort.from_bytes(messages.field(message, "cohort", bytes))
    if len(cohort) < config.min_clients:
        raise ProtocolError(
            f"the cohort has {len(cohort):,} clients, but this helper's falkor-min-clients is "
            f"{config.min_clients:,}; sample more"
        )
    enrolments = map(Enrolment.from_bytes, messages.field(message, "enrolments", list))
    with Server(job, config.identity, store=config.store, roster=lambda: config.roster) as server:
        server.enrol(*enrolments)
        return messages.content_with(server.share(cohort), roster=config.roster.packed)
