"""`calinet merge`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from calinet_peft.api.model_folder import ModelFolder
from calinet_peft.cli.app import app, runner
from calinet_peft.cli.options import Device, Json, Overwrite, Quiet, Seed


@app.command(short_help="Save an adapter and its base as one plain model.")
def merge(
    adapter: Annotated[str, Argument(metavar="ADAPTER", help="An adapter's folder or Hub name.")],
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="Where to save the merged model.")],
    json_file: Json = None,
    overwrite: Overwrite = False,
    seed: Seed = 0,
    device: Device = None,
    dtype: Annotated[str | None, Option(help="float32, bfloat16 or float16. By default, the checkpoint's own.")] = None,
    quiet: Quiet = False,
) -> None:
    """Save an adapter and its base as one verified model, which transformers loads without this package."""
    folder = ModelFolder("merge", output, overwrite)
    folder.check()
    folder.check_apart(json_file)
    runner(json_file, overwrite, device, dtype, quiet, inputs=[adapter])("merge", adapter, output, overwrite=overwrite)
