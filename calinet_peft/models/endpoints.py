"""Reach the model that `endpoint` names. No other option makes a command send a prompt anywhere."""

from typing import Any

from calinet_peft.errors import CaliNetError
from calinet_peft.scoring.server import Server


def connect(model: Any, endpoint: str, **local_options: Any) -> Server:
    """`local_options` are those that only a model in this process can follow, and must not have been given."""
    if not isinstance(model, str):
        raise CaliNetError(f"The model is a {type(model).__name__}. With an endpoint, give the server's name for it.")
    if given := [name for name, option in local_options.items() if option is not None]:
        raise CaliNetError(
            f"`{given[0]}` applies to a model that is loaded here, and not to an endpoint. Leave it out."
        )
    return Server(endpoint, model)


def base_address(base: Any, endpoint: str | None, base_endpoint: str | None) -> str | None:
    """Where the model to compare with is served: by default, beside the model itself."""
    if base_endpoint is not None and (base is None or endpoint is None):
        raise CaliNetError("--base-endpoint says where --base is served, beside --endpoint. Give both of those too.")
    return endpoint if base_endpoint is None else base_endpoint


def check_apart(server: Server, base: Server) -> None:
    if (server.url, server.name) == (base.url, base.name):
        raise CaliNetError(
            f"The model and its base are both {server.name} at {server.url}. Name another model in --base, or another "
            "server in --base-endpoint."
        )
