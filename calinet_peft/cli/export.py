"""The commands that send an adapter elsewhere: `merge` and `push`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from calinet_peft.api.choices import Quantization
from calinet_peft.cli.app import app, library, runner
from calinet_peft.cli.options import Device, Json, Overwrite, Quiet, Seed
from calinet_peft.cli.outputs import Outputs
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


@app.command()
def push(
    adapter: Annotated[str, Argument(metavar="ADAPTER", help="An adapter's folder or Hub name.")],
    repo: Annotated[str, Argument(metavar="REPO", help="Such as your-name/t5-fixed. It is created if need be.")],
    private: Annotated[
        bool | None,
        Option(
            "--private/--public",
            help="A new repository is private unless you give --public. --private also refuses one that is public.",
        ),
    ] = None,
    revision: Annotated[str | None, Option(metavar="BRANCH", help="The branch to commit to.")] = None,
    token: Annotated[
        str | None, Option(help="One that may write. By default HF_TOKEN, or that of `hf auth login`.")
    ] = None,
    base_model: Annotated[
        str | None, Option(metavar="NAME", help="The Hub name of a base model that was loaded from a folder.")
    ] = None,
    include_facts: Annotated[
        bool, Option("--include-facts", help="Also send calibration.json, which lists the facts.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would be sent.")] = False,
    json_file: Json = None,
    overwrite: Overwrite = False,
    seed: Seed = 0,
    quiet: Quiet = False,
) -> None:
    """Upload an adapter to the Hub with a model card. Its weights reveal the facts; their list stays here."""
    outputs = Outputs(json_file, inputs=[adapter])
    outputs.check(overwrite)
    where = {"private": private, "revision": revision, "token": token}
    what = {"base_model": base_model, "include_facts": include_facts, "dry_run": dry_run}
    result = library(quiet).push(adapter, repo, **where, **what)
    outputs.show(result, overwrite)
