"""`reprieve export`, which writes the model of a checkpoint to one file."""

from __future__ import annotations

from pathlib import Path

import click

from reprieve.checkpoint.manifest import Damaged
from reprieve.cli.common import examples, explained, open_checkpoints
from reprieve.errors import ReprieveError

_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")


@click.command(
    epilog=examples(
        "reprieve export runs/gpt gpt.safetensors",
        "reprieve export runs/gpt/step-00004200 ema.pt --key ema",
    )
)
@click.argument("directory")
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--key",
    metavar="KEY",
    help="The state's key, or KEY/SUBMODULE. [default: model, or the only module]",
)
@click.option("--force", is_flag=True, help="Replace OUTPUT if it exists.")
def export(directory: str, output: Path, key: str | None, force: bool) -> None:
    """Write the model in DIRECTORY to the one file OUTPUT.

    DIRECTORY is a run's folder, for its newest checkpoint, or one checkpoint. The suffix picks the
    format: .safetensors; .pt, .pth or .bin for torch.save; .ckpt for a whole Lightning checkpoint.
    """
    is_url = ":/" in str(output)
    if output.suffix.lower() not in _SUFFIXES or is_url:
        raise click.BadParameter(
            f"{output} must be a local file that ends in {', '.join(_SUFFIXES)}",
            param_hint="OUTPUT",
        )
    if output.exists() and not force:
        raise click.BadParameter(f"{output} exists; add --force to replace it", param_hint="OUTPUT")
    with explained():
        folder, (newest, *older) = open_checkpoints(directory)
        # This imports torch, which takes seconds, so the arguments are checked first.
        from reprieve.pytorch.export import export as export_checkpoint

        try:
            export_checkpoint(folder.complete(newest), output, key)
        except Damaged as fault:
            remedy = f"; try {folder.storage.show(older[0])}" if older else ""
            raise ReprieveError(f"{newest} is damaged ({fault}){remedy}") from None
    click.echo(f"exported {newest} to {output}")
