"""`calinet ask`."""

from typing import Annotated

from typer import Argument, Option

from calinet_peft.cli.app import app, runner
from calinet_peft.cli.options import Device, Dtype, Endpoint, Json, Model, Overwrite, Quiet, Seed, System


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
