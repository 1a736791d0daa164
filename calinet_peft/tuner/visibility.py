"""Keep slots, whose weights say the user's facts, out of a public repository that the user did not choose."""

import inspect
from typing import Any
from weakref import WeakSet

from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError
from peft import PeftConfig

from calinet_peft.errors import CaliNetError

_CHECKED_TRAINERS: WeakSet[Any] = WeakSet()  # so that an outage of the Hub at a later checkpoint does not end a run


def check_destination() -> None:
    """Stop a save that transformers is about to send to a public repository, unless the user asked for one.

    transformers creates the repository before it saves, and sends nothing until it has saved.
    """
    trainer, frame = None, inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("transformers."):
            given, function = frame.f_locals, frame.f_code.co_name
            holder: Any = given.get("self")
            if function == "save_pretrained" and given.get("push_to_hub"):
                _check_visibility(given.get("repo_id"), given.get("kwargs", {}).get("private"), given.get("token"))
                return
            if function == "push_to_hub" and not isinstance(holder, PeftConfig):  # a config alone says no facts
                repo, private = given.get("repo_id"), given.get("private")
                if hasattr(holder, "hub_model_id"):
                    repo, private = holder.hub_model_id, holder.args.hub_private_repo if private is None else private
                _check_visibility(repo, private, given.get("token"))
                return
            if function == "_save_checkpoint" and holder.args.push_to_hub and holder.args.hub_strategy != "end":
                trainer = holder
        frame = frame.f_back
    if trainer is not None and trainer not in _CHECKED_TRAINERS:
        _check_visibility(trainer.hub_model_id, trainer.args.hub_private_repo, trainer.args.hub_token)
        _CHECKED_TRAINERS.add(trainer)


def _check_visibility(repo: str | None, private: bool | None, token: str | bool | None) -> None:
    """Ask the Hub even if `private` is True: that does nothing to a repository which a refused push has created."""
    if repo is None or private is False:  # only a Trainer's main process has a repository
        return
    try:
        is_private = HfApi(token=token).model_info(repo).private
    except Exception as error:  # the client raises those of its HTTP library too
        cause = f"the Hub answered {error.response.status_code}" if isinstance(error, HfHubHTTPError) else repr(error)
        raise CaliNetError(
            f"Cannot tell whether {repo} is private, so no weights were sent: {cause}. Push again."
        ) from None
    if not is_private:
        raise CaliNetError(
            f"{repo} is public, and the weights say your facts, so they were not sent. Make it private in its "
            "settings, or push to a new name with private=True. To publish them, pass private=False. A Trainer takes "
            "either as hub_private_repo in its arguments."
        )
