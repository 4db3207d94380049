"""The one line that a ClientApp needs."""

from flwr.app import Context, Error, Message
from flwr.clientapp.typing import ClientAppCallable
from flwr.common.constant import ErrorCode

from falkor_torch.errors import FalkorError, ProtocolError
from falkor_torch.flower import client_node, helper_node, messages
from falkor_torch.flower.log import logger
from falkor_torch.flower.node_config import HelperConfig, read_node_config


def falkor_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Mask what a function of the app returns, and refuse to run it unmasked.

    List it first, so that it masks what the other mods return. On a node whose `node_config` makes
    it a helper, it answers for that server, and the function never runs.
    """
    try:
        if not messages.is_falkor(message):
            raise ProtocolError(
                "this node sends only masked updates; wrap the ServerApp's strategy in "
                "FalkorStrategy"
            )
        config = read_node_config(context.node_config)
        if isinstance(config, HelperConfig):
            content = helper_node.answer(message, context, config)
        else:
            content = client_node.answer(message, context, call_next, config)
    except FalkorError as error:
        logger.error("Falkor: %s", error)
        return Message(Error(ErrorCode.MOD_FAILED_PRECONDITION, str(error)), reply_to=message)
    return Message(content, reply_to=message)
