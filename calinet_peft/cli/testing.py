"""`calinet test`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from calinet_peft.cli.app import app, runner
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
)
from calinet_peft.cli.outputs import Html
from calinet_peft.cli.table_options import Sheet, Split
from calinet_peft.facts.readers.cases import read_cases


@app.command("test", short_help="Run your own tests on a model or an adapter.")
def run_tests(
    model: Model,
    cases: Annotated[
        str,
        Argument(
            metavar="CASES",
            help="A table with prompt or messages, and says, never_says or unchanged; - for standard input.",
        ),
    ],
    base: Base = None,
    max_tokens: ReplyTokens = 256,
    endpoint: Endpoint = None,
    base_endpoint: BaseEndpoint = None,
    sheet: Sheet = None,
    split: Split = None,
    json_file: Json = None,
    html: Html = None,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Also save the result as JUnit XML.")] = None,
    overwrite: Overwrite = False,
    seed: Seed = 0,
    device: Device = None,
    dtype: Dtype = None,
    quiet: Quiet = False,
) -> None:
    """Print each failure with its reply. Exit with 0 if all tests pass, 1 if any fails, and 2 on bad input."""
    run = runner(json_file, overwrite, device, dtype, quiet, html=html, junit=junit, inputs=(model, cases, base))
    served = {"endpoint": endpoint, "base_endpoint": base_endpoint}
    if not run("test", model, read_cases(cases, sheet, split), base=base, max_tokens=max_tokens, **served).passed:
        raise Exit(1)
