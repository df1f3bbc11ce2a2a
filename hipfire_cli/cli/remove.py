"""`hipfire rm`: delete models that hipfire downloaded."""

from typing import Annotated

from typer import Argument

from hipfire_cli.cli import flags
from hipfire_cli.cli.terminal import Terminal, print_json
from hipfire_cli.settings import Settings
from hipfire_cli.text.terminal import neutralise


def remove(
    models: Annotated[list[str], Argument(help="Names from `hipfire list`, or owner/repo:QUANT.")],
    as_json: flags.Json = False,
) -> None:
    """Delete models that hipfire downloaded or converted.

    Files that another tool put in the Hugging Face cache are left alone.

    Examples:
      hipfire rm smollm2:360m
      hipfire rm flash-next:Q8_0 Qwen/Qwen3-8B-GGUF:Q4_K_M
    """
    from hipfire_cli.hub.inventory import find_removable, how_to_clear, remove_model
    from hipfire_cli.reporter import format_size

    terminal = Terminal()
    home = Settings.from_environment(note=terminal.warn).data_directory
    # A mistake in any name is found before anything is deleted.
    found = {model.name: model for model in (find_removable(name, home) for name in models)}
    removed = []
    for name, model in found.items():
        freed, kept = remove_model(model)
        removed.append({"name": name, "freed_bytes": freed, "kept_bytes": kept})
        if not as_json:
            print(
                neutralise(f"Removed {name}, which freed {format_size(freed) if freed else 'no space'}."),
                flush=True,
            )
        if kept:
            terminal.warn(
                f"{format_size(kept)} of it stays, which hipfire has no record of downloading, or which "
                f"another tool links to. {how_to_clear(model)}."
            )
    if as_json:
        print_json({"removed": removed})
