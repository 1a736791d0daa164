"""The commands that put your own prompts to a model: `ask` and `chat`."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated

from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text
from typer import Argument, Option

from calinet_peft.cli.app import app, library, runner
from calinet_peft.cli.options import (
    Base,
    BaseEndpoint,
    Device,
    Dtype,
    Endpoint,
    Json,
    Model,
    Overwrite,
    Quiet,
    ReplyTokens,
    Seed,
    System,
)
from calinet_peft.errors import CaliNetError
from calinet_peft.report.text import printable, printable_lines

if TYPE_CHECKING:
    from calinet_peft.evaluation.conversation import Speaker


_TITLES = ("Model", "Base model")
_UNFINISHED = "\ufffd"  # what a character decodes as until all of its tokens have come
_HELP = "Type /reset to start again, and /exit to end. Ctrl-C stops a reply."

Show = Callable[[int, str, bool], None]
"""Takes a speaker's number, its reply so far, and whether that is all."""


@app.command(short_help="Ask a model, with and without its adapter.")
def ask(
    model: Model,
    prompt: Annotated[
        str, Argument(metavar="PROMPT", help="A sentence with [Y] for the blank, a sentence start, or a question.")
    ],
    system: System = None,
    max_tokens: Annotated[
        int, Option(min=1, help="The longest answer to allow for. A chat reply always gets at least 256.")
    ] = 12,
    endpoint: Endpoint = None,
    json_file: Json = None,
    overwrite: Overwrite = False,
    seed: Seed = 0,
    device: Device = None,
    dtype: Dtype = None,
    quiet: Quiet = False,
) -> None:
    """Print the model's answer, with and without its adapter."""
    run = runner(json_file, overwrite, device, dtype, quiet, inputs=(model,))
    run("ask", model, prompt, system=system, max_tokens=max_tokens, endpoint=endpoint)


@app.command(short_help="Talk with a chat model, beside its base model if you like.")
def chat(
    model: Model,
    system: System = None,
    compare: Annotated[bool, Option("--compare", help="Also show the reply without the adapter.")] = False,
    base: Base = None,
    max_tokens: ReplyTokens = 256,
    endpoint: Endpoint = None,
    base_endpoint: BaseEndpoint = None,
    device: Device = None,
    dtype: Dtype = None,
    quiet: Quiet = False,
) -> None:
    """Each line of standard input is a message. /reset forgets the conversation, and /exit or Ctrl-D ends it."""
    library(quiet)
    from calinet_peft.api.chatting import speakers

    talking = speakers(model, base, compare, system, max_tokens, device, dtype, endpoint, base_endpoint)
    for message in _messages(quiet):
        if message == "/reset":
            for speaker in talking:
                speaker.history.clear()
            continue
        try:
            _turn(talking, message)
        except (CaliNetError, KeyboardInterrupt) as error:
            if not sys.stdin.isatty():
                raise
            print(f"\n{printable(str(error)) or 'Stopped.'} That message is forgotten.", file=sys.stderr)


def _messages(quiet: bool) -> Iterator[str]:
    if typed := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (gives `input` its arrow keys)
        if not quiet:
            print(_HELP, file=sys.stderr)
    try:
        while (line := input("> " if typed and sys.stdout.isatty() else "").strip()) not in ("/exit", "/quit"):
            if line == "/help":
                print(_HELP, file=sys.stderr)
            elif line:
                yield line
    except UnicodeDecodeError:
        raise CaliNetError("Standard input is not UTF-8 text. Convert it, or set the terminal to UTF-8.") from None
    except EOFError:
        return


def _turn(talking: Sequence["Speaker"], message: str) -> None:
    replies = []
    with _columns() if len(talking) > 1 and sys.stdout.isatty() else _lines(labelled=len(talking) > 1) as show:
        for number, speaker in enumerate(talking):
            replies.append(reply := speaker.reply(message, partial(_growing, show, number)))
            show(number, reply.text + " [cut off]" * reply.cut_off, True)
    for speaker, reply in zip(talking, replies, strict=True):
        speaker.remember(message, reply)


def _growing(show: Show, number: int, text: str) -> None:
    show(number, text.rstrip(_UNFINISHED).strip(), False)


@contextmanager
def _lines(labelled: bool) -> Iterator[Show]:
    """One reply after the other. Only what is new is written, so a pipe gets plain text."""
    written: dict[int, int] = {}

    def show(number: int, text: str, done: bool) -> None:
        shown = printable_lines(text, f"{_TITLES[number] + ':':<12}" if labelled else "")
        print(shown[written.get(number, 0) :], end="\n" * done, flush=True)
        written[number] = max(len(shown), written.get(number, 0))

    yield show


@contextmanager
def _columns() -> Iterator[Show]:
    """Two replies side by side, drawn again as they grow."""
    texts = ["", ""]

    def show(number: int, text: str, done: bool) -> None:
        texts[number] = printable_lines(text)
        table = Table(*(Column(title, ratio=1, overflow="fold") for title in _TITLES), box=box.MINIMAL, expand=True)
        table.add_row(*map(Text, texts))
        live.update(table, refresh=True)

    with Live(console=Console(), auto_refresh=False) as live:
        yield show
