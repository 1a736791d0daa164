"""Load the models that `calinet chat` talks with."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from calinet_peft.errors import CaliNetError
from calinet_peft.evaluation.conversation import Speaker
from calinet_peft.evaluation.replies import chats
from calinet_peft.models.endpoints import base_address, check_apart, connect
from calinet_peft.models.loading import Loaded, load
from calinet_peft.scoring import make_scorer


def speakers(
    model: str,
    base: str | None,
    compare: bool,
    system: str | None,
    max_tokens: int,
    device: str | None = None,
    dtype: str | None = None,
    endpoint: str | None = None,
    base_endpoint: str | None = None,
) -> list[Speaker]:
    """The model, and then its base model if it is named or is to be compared."""

    def speaker(loaded: Loaded, without_adapter: bool = False) -> Speaker:
        scorer = make_scorer(loaded.base, loaded.tokenizer)
        if not chats(scorer):
            raise CaliNetError(f"{loaded.name} has no chat template, so it holds no conversation. Use `calinet ask`.")
        return Speaker(scorer, system, max_tokens, partial(_speaking, loaded, without_adapter))

    address = base_address(base, endpoint, base_endpoint)
    if endpoint is not None and address is not None:
        if compare and base is None:
            raise _nothing_to_compare("A served model")
        servers = [connect(model, endpoint, device=device, dtype=dtype)]
        if base is not None:
            servers.append(connect(base, address))
            check_apart(*servers)
        return [Speaker(server, system, max_tokens) for server in servers]
    own = speaker(loaded := load(model, None, device, dtype))
    if base is not None:
        return [own, speaker(load(base, None, device, dtype))]
    if compare and loaded.adapted is None:
        raise _nothing_to_compare(loaded.name)
    return [own, speaker(loaded, without_adapter=True)] if compare else [own]


@contextmanager
def _speaking(loaded: Loaded, without_adapter: bool) -> Iterator[None]:
    with loaded.at_rest(), loaded.without_adapter() if without_adapter else nullcontext():
        yield


def _nothing_to_compare(name: str) -> CaliNetError:
    return CaliNetError(f"{name} has no adapter to switch off. Name the model to compare it with in --base.")
