"""The one line that a ClientApp needs."""

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp.typing import ClientAppCallable
from flwr.common.constant import ErrorCode

from falkor_torch.errors import FalkorError, ProtocolError
from falkor_torch.flower import client_node, helper_node, messages
from falkor_torch.flower.log import logger
from falkor_torch.flower.node_config import HelperConfig, read_node_config
from falkor_torch.flower.whole_app import cover_whole_apps, is_covered


def falkor_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Mask what each function of the app returns, and refuse to run any unmasked.

    Wherever it is listed, it covers the whole app, and runs outside of its other mods and its
    lifespan. On a node whose `node_config` makes it a helper, it answers for that server, and none
    of the app runs.
    """
    if is_covered(context):
        return call_next(message, context)
    reason = (
        "falkor_mod is called from other code, so it cannot cover the whole app; list it itself, "
        "as in ClientApp(mods=[falkor_mod, ...])"
    )
    logger.error("Falkor: %s", reason)
    return _refusal(message, reason)


def _around_the_app(message: Message, context: Context, call_app: ClientAppCallable) -> Message:
    try:
        return Message(_answer(message, context, call_app), reply_to=message)
    except ProtocolError as error:  # which tells only of the request
        logger.error("Falkor: %s", error)
        reason = str(error)
    except Exception as error:  # which may quote the node's files
        logger.error("Falkor: %s", error, exc_info=not isinstance(error, FalkorError))
        reason = "it failed on its --node-config, its files or the request; see that node's own log"
    return _refusal(message, reason)


def _refusal(message: Message, reason: str) -> Message:
    return Message(Error(ErrorCode.MOD_FAILED_PRECONDITION, reason), reply_to=message)


def _answer(message: Message, context: Context, call_app: ClientAppCallable) -> RecordDict:
    if not messages.is_falkor(message):
        raise ProtocolError(
            "this node sends only masked updates; wrap the ServerApp's strategy in "
            "FalkorStrategy. Queries and other messages from outside it get no answer."
        )
    config = read_node_config(context.node_config)
    if isinstance(config, HelperConfig):
        return helper_node.answer(message, context, config)
    return client_node.answer(message, context, call_app, config)


cover_whole_apps(falkor_mod, _around_the_app)
