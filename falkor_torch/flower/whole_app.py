"""Makes a mod cover all of any ClientApp that lists it anywhere.

The ServerApp chooses which function a message goes to, and Flower calls no mod of another function.
Nor does it tell a mod where it was listed. So this hooks into `ClientApp` itself, and leaves alone
every app that does not list the mod.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from flwr.app import Context, Message
from flwr.clientapp import ClientApp, client_app
from flwr.clientapp.typing import ClientAppCallable, Mod


@dataclass
class FailedApp:
    """What the mod gets in place of a function, when the app has raised outside of the mod."""

    error: Exception

    def __call__(self, message: Message, context: Context) -> Message:
        """Fail as the function would have."""
        raise self.error


def cover_whole_apps(mod: Mod) -> None:
    """Install the hooks."""
    _hoist_from_functions(mod)
    _catch_outer_errors(mod)


def _hoist_from_functions(mod: Mod) -> None:
    get_decorator = client_app._get_decorator

    @functools.wraps(get_decorator)
    def hoisting(
        app: ClientApp, category: str, action: str, mods: list[Mod] | None
    ) -> Callable[[ClientAppCallable], ClientAppCallable]:
        if mod in (mods or []) and mod not in app._mods:
            app._mods = [*app._mods, mod]
            for name, function in app._registered_funcs.items():
                app._registered_funcs[name] = _behind(mod, function)
        return get_decorator(app, category, action, [each for each in mods or [] if each != mod])

    client_app._get_decorator = hoisting


def _catch_outer_errors(mod: Mod) -> None:
    """Flower would send the text of an error in the app's lifespan, which is outside every mod."""
    call = ClientApp.__call__

    @functools.wraps(call)
    def catching(app: ClientApp, message: Message, context: Context) -> Message:
        try:
            return call(app, message, context)
        except Exception as error:
            if mod not in app._mods:
                raise
            return mod(message, context, FailedApp(error))

    ClientApp.__call__ = catching  # type: ignore[method-assign, assignment]


def _behind(mod: Mod, function: ClientAppCallable) -> ClientAppCallable:
    return lambda message, context: mod(message, context, function)
