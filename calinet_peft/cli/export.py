"""`calinet merge`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from calinet_peft.api.choices import Quantization
from calinet_peft.cli.app import app, runner
from calinet_peft.cli.options import Device, Json, Overwrite, Quiet, Seed
from calinet_peft.export.gguf_file import GgufFile, is_gguf
from calinet_peft.export.model_folder import ModelFolder


@app.command(short_help="Save an adapter and its base as one plain model, or as GGUF.")
def merge(
    adapter: Annotated[str, Argument(metavar="ADAPTER", help="An adapter's folder or Hub name.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="PATH", help="A folder to make, or a file that ends in .gguf.")
    ],
    quantize: Annotated[Quantization | None, Option(help="Quantise the GGUF file to this type.")] = None,
    json_file: Json = None,
    overwrite: Overwrite = False,
    seed: Seed = 0,
    device: Device = None,
    dtype: Annotated[str | None, Option(help="float32, bfloat16 or float16. By default, the checkpoint's own.")] = None,
    quiet: Quiet = False,
) -> None:
    """Save an adapter and its base as one verified model: a folder for transformers, or GGUF for llama.cpp."""
    destination = GgufFile(output, overwrite) if is_gguf(output) else ModelFolder("merge", output, overwrite)
    destination.check()
    destination.check_apart(json_file)
    run = runner(json_file, overwrite, device, dtype, quiet, inputs=[adapter])
    run("merge", adapter, output, quantize=quantize, overwrite=overwrite)
