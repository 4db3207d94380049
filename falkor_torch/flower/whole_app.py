"""Makes a mod cover all of any ClientApp that lists it anywhere.

The ServerApp chooses which function a message goes to, and Flower calls no mod of another function.
An app's lifespan and its earlier mods are outside a mod, too. So this hooks into `ClientApp`
itself, and leaves alone every app that does not list the mod.
"""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar

from flwr.app import Context, Message
from flwr.clientapp import ClientApp, client_app
from flwr.clientapp.typing import ClientAppCallable, Mod

_MARK = "_a_function_lists_falkor_mod"
_is_covered = ContextVar("is_covered", default=False)
_covered_contexts: list[int] = []


def is_covered(context: Context) -> bool:
    """Tell whether the caller runs inside the outermost mod, also in a thread of another mod."""
    return _is_covered.get() or id(context) in _covered_contexts


def cover_whole_apps(listed: Mod, outermost: Mod) -> None:
    """Run `outermost` around each app that has `listed` among its mods, or a function's."""
    get_decorator, call = client_app._get_decorator, ClientApp.__call__

    @functools.wraps(get_decorator)
    def marking(
        app: ClientApp, category: str, action: str, mods: list[Mod] | None
    ) -> Callable[[ClientAppCallable], ClientAppCallable]:
        if listed in map(_unwrapped, mods or []):
            setattr(app, _MARK, True)
        return get_decorator(app, category, action, mods)

    def call_covered(app: ClientApp, message: Message, context: Context) -> Message:
        token = _is_covered.set(True)
        _covered_contexts.append(id(context))
        try:
            return call(app, message, context)
        finally:
            _covered_contexts.remove(id(context))
            _is_covered.reset(token)

    @functools.wraps(call)
    def covering(app: ClientApp, message: Message, context: Context) -> Message:
        is_marked = hasattr(app, _MARK) or listed in map(_unwrapped, app._mods)
        if is_marked and not _is_covered.get():  # as it is when one app calls another
            return outermost(message, context, functools.partial(call_covered, app))
        return call(app, message, context)

    client_app._get_decorator = marking
    ClientApp.__call__ = covering  # type: ignore[method-assign, assignment]


def _unwrapped(mod: Mod) -> object:
    inner = inspect.unwrap(mod)
    return _unwrapped(inner.func) if isinstance(inner, functools.partial) else inner
