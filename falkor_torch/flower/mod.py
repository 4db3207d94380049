"""The one line that a ClientApp needs."""

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp.typing import ClientAppCallable
from flwr.common.constant import ErrorCode

from falkor_torch.errors import FalkorError, ProtocolError
from falkor_torch.flower import client_node, helper_node, messages
from falkor_torch.flower.log import logger
from falkor_torch.flower.node_config import HelperConfig, read_node_config
from falkor_torch.flower.whole_app import FailedApp, cover_whole_apps


def falkor_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Mask what each function of the app returns, and refuse to run any unmasked.

    List it first, so that it masks what the other mods return. It covers the whole app, even if
    only one function lists it. On a node whose `node_config` makes it a helper, it answers for that
    server, and no function runs.
    """
    try:
        return Message(_answer(message, context, call_next), reply_to=message)
    except ProtocolError as error:  # which tells only of the request
        logger.error("Falkor: %s", error)
        reason = str(error)
    except Exception as error:  # which may quote the node's files
        logger.error("Falkor: %s", error, exc_info=not isinstance(error, FalkorError))
        reason = "it failed on its --node-config, its files or the request; see that node's own log"
    return Message(Error(ErrorCode.MOD_FAILED_PRECONDITION, reason), reply_to=message)


def _answer(message: Message, context: Context, call_app: ClientAppCallable) -> RecordDict:
    if not messages.is_falkor(message):
        raise ProtocolError(
            "this node sends only masked updates; wrap the ServerApp's strategy in "
            "FalkorStrategy. Queries and other messages from outside it get no answer."
        )
    config = read_node_config(context.node_config)
    if isinstance(config, HelperConfig):
        if isinstance(call_app, FailedApp):  # an earlier mod may have refused the request
            raise call_app.error
        return helper_node.answer(message, context, config)
    return client_node.answer(message, context, call_app, config)


cover_whole_apps(falkor_mod)
