"""What a SuperNode answers when it is one of the job's servers."""

from flwr.app import Context, Message, RecordDict

from falkor_torch.aggregation import Cohort, Enrolment, Server
from falkor_torch.errors import ProtocolError
from falkor_torch.flower import binding, messages
from falkor_torch.flower.messages import Step
from falkor_torch.flower.node_config import HelperConfig


def answer(message: Message, context: Context, config: HelperConfig) -> RecordDict:
    """It tells its roster, so that the funnel can leave out whom this node would."""
    step = messages.field(message, "step", str)
    if step == Step.INTRODUCTION:
        return messages.content(
            helper=config.identity.public.to_bytes(),
            roster=config.roster.packed,
            run_digest=binding.run_digest(context),
            min_clients=config.min_clients,
        )
    if step not in (Step.TICKET, Step.SHARE):
        raise ProtocolError(
            "this node is a helper and does not train; check FalkorStrategy(helpers=)"
        )
    job = messages.job(message)
    with Server(job, config.identity, store=config.store, roster=config.roster_path) as server:
        if step == Step.TICKET:
            ticket = server.ticket(messages.field(message, "round", int))
            return messages.content(ticket=ticket.to_bytes())
        return _share(message, server, config)


def _share(message: Message, server: Server, config: HelperConfig) -> RecordDict:
    cohort = Cohort.from_bytes(messages.field(message, "cohort", bytes))
    if len(cohort) < config.min_clients:
        raise ProtocolError(
            f"the cohort has {len(cohort):,} clients, but this helper's falkor-min-clients is "
            f"{config.min_clients:,}; sample more"
        )
    server.enrol(*map(Enrolment.from_bytes, messages.field(message, "enrolments", list)))
    share = server.share(cohort)
    try:  # which saves the next round a trip
        ticket = server.ticket(cohort.round.number + 1).to_bytes()
    except ProtocolError:  # as when the privacy budget is spent
        ticket = b""
    return messages.content_with(share, roster=config.roster.packed, ticket=ticket)
