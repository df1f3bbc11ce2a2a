"""`hipfire pull`: download a model ahead of its use."""

from typing import Annotated

from typer import Argument

from hipfire_cli.cli import flags
from hipfire_cli.cli.terminal import Terminal, print_json
from hipfire_cli.settings import Settings
from hipfire_cli.text.terminal import neutralise


def pull(
    model: Annotated[
        str, Argument(help="A name from `hipfire list --all`, or owner/repo. Either may end in :QUANT.")
    ],
    as_json: flags.Json = False,
    quiet: flags.Quiet = False,
) -> None:
    """Download a model and its MTP sidecar, or bring one up to date.

    After an interruption, the same command resumes. A safetensors checkpoint is converted.

    Examples:
      hipfire pull flash-next
      hipfire pull flash-next:UD-IQ4_XS
      hipfire pull Qwen/Qwen3-8B-GGUF:Q4_K_M
    """
    from hipfire_cli.hub.resolve import pull_model
    from hipfire_cli.reporter import Reporter, format_size
    from hipfire_cli.weights.disk_space import disk_size
    from hipfire_cli.weights.gguf_file import shard_paths
    from hipfire_cli.weights.sidecar import find_sidecar

    with Terminal(quiet=quiet) as terminal:
        home = Settings.from_environment(note=terminal.warn).data_directory
        pulled = pull_model(model, home, Reporter(terminal.inform, terminal.progress))
        sidecar = find_sidecar(pulled.model, Reporter(terminal.warn))
    files = [pulled.model, sidecar] if sidecar else [pulled.model]
    size = disk_size(shard for file in files for shard in shard_paths(file.path))
    if as_json:
        sidecar_path = str(sidecar.path) if sidecar else None
        print_json(
            {"name": pulled.name, "path": str(pulled.model.path), "sidecar": sidecar_path, "bytes": size}
        )
    else:
        head = " with its MTP sidecar" if sidecar else ""
        print(neutralise(f"{pulled.name} is ready ({format_size(size)}{head}): {pulled.model.path}"))
