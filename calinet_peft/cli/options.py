"""Arguments and options that several commands share."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.readers.folders import is_table


def _not_a_table(model: str) -> str:
    if is_table(model) and os.path.isfile(model):
        raise CaliNetError(f"{model} is a table, and the model comes first. Give MODEL, such as openai-community/gpt2.")
    return model


Model = Annotated[
    str,
    Argument(
        metavar="MODEL", help="A Hub name or NAME@REVISION, a model folder, or an adapter.", callback=_not_a_table
    ),
]
Facts = Annotated[
    str,
    Argument(
        metavar="FACTS",
        help="A CSV, JSON or Parquet file, a workbook, a folder, or hf://datasets/OWNER/NAME; - for standard input.",
    ),
]
Templates = Annotated[
    Path | None, Option(metavar="FILE", help="A table of your own wordings, which replace the built-in ones.")
]
Keep = Annotated[Path | None, Option(metavar="FILE", help="Facts that must not change, laid out like FACTS.")]
System = Annotated[str | None, Option(metavar="TEXT", help="A system prompt, for a chat model.")]
Base = Annotated[
    str | None,
    Option(metavar="MODEL", help="The model to compare with, where MODEL has no adapter to switch off."),
]
Endpoint = Annotated[
    str | None,
    Option(
        metavar="URL",
        help="Send the prompts to this OpenAI-compatible server, whose name for the model is MODEL. "
        "A key is read from CALINET_API_KEY.",
    ),
]
BaseEndpoint = Annotated[str | None, Option(metavar="URL", help="The server of --base, if it is not --endpoint.")]
ReplyTokens = Annotated[int, Option(min=1, help="The longest chat reply to allow for.")]
Json = Annotated[Path | None, Option("--json", metavar="FILE", help="Also save the result as JSON.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace outputs that exist.")]
Seed = Annotated[int, Option(help="Seeds every random choice.")]
Device = Annotated[
    str | None,
    Option(help="Such as cpu, cuda or mps; auto spreads a big model. By default, the best one present."),
]
Dtype = Annotated[
    str | None,
    Option(
        help="float32, bfloat16 or float16; or int8 or nf4, to load in 8 or 4 bits with bitsandbytes. "
        "By default float32, or the checkpoint's own on CUDA."
    ),
]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Show no progress bars.")]
