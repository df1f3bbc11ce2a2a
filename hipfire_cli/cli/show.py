"""`hipfire show`: a model's metadata, tensor types, head and memory plan."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from hipfire_cli.cli import flags
from hipfire_cli.cli.terminal import Terminal, print_json, print_section
from hipfire_cli.errors import UsageError
from hipfire_cli.reporter import format_size
from hipfire_cli.settings import MODEL
from hipfire_cli.system.console import neutralise

if TYPE_CHECKING:
    from hipfire_cli.runtime.memory_plan import MemoryPlan

VALUE_COLUMNS = 60
_ROOMS = {
    "reserved": "reserved on the card",
    "spare": "what the card has to spare",
    "borrowed": "borrowed from the expert cache, with the weights on the host",
    "host": "on the host, where the CPU runs it",
}


@click.argument("name", metavar="[MODEL]", required=False)
@flags.shared(MODEL, "spec")
@flags.as_json
def show(name: str | None, as_json: bool, **given: Any) -> None:
    """Describe a model, and how it would fit the device, without loading it.

    Examples:
      hipfire show flash-next:tiny
      hipfire show -m model.gguf --device hip -c 65536
    """
    from hipfire_cli.loading.inspection import inspect_model

    if name is not None and given["model"] is not None:
        raise UsageError("Name the model once: either with -m or without.")
    found = inspect_model(flags.settings(given, terminal := Terminal()).with_flags(model=name), terminal.warn)
    if as_json:
        print_json(asdict(found))
        return
    files = [("file", path) for path in found.files]
    draft = (
        [(f"{found.drafter} drafter" if found.drafter else "draft model", found.draft)] if found.draft else []
    )
    files += [("dense weights", f"narrowed to {found.requantize}")] if found.requantize else []
    purpose = ("pooling", found.pooling) if found.pooling else ("MTP head", found.head or "none")
    print_section(neutralise(found.name), [("architecture", found.architecture), *files, purpose, *draft])
    print_section("\nMetadata", [(key, _one_line(value)) for key, value in found.metadata.items()])
    print_section(
        "\nTensor types",
        [(share.type, f"{format_size(share.bytes):>8} in {share.tensors}") for share in found.types],
    )
    for share in found.devices:
        several = len(found.devices) > 1
        title = f"{share.device} ({share.name})" if several else found.device
        rows = [("layers", f"{share.layers:>8}  from layer {share.first_layer}")] * several
        print_section(
            f"\nMemory on {title}", [*rows, *_memory_rows(share.memory, last=share is found.devices[-1])]
        )
    if tower := found.tower:
        rows = [("file", tower.file), _row("weights", tower.weights)]
        rows.append(_row("scratch", tower.scratch, f"for up to {tower.tokens} tokens of a picture at once"))
        print_section("\nVision tower, from the first picture on", [*rows, ("room", _ROOMS[tower.room])])
    print_section("\nIt cannot be loaded", [("", found.problem)] if found.problem else [])


def _one_line(value: object) -> str:
    text = f"{value:g}" if isinstance(value, float) else " ".join(str(value).split())
    return text if len(text) <= VALUE_COLUMNS else f"{text[: VALUE_COLUMNS - 3]}..."


def _row(label: str, nbytes: int, remark: str = "") -> tuple[str, str]:
    return label, f"{format_size(nbytes):>8}  {remark}".rstrip()


def _memory_rows(plan: "MemoryPlan", *, last: bool) -> Iterator[tuple[str, str]]:
    split = f"with the experts of {plan.device_layers} of {plan.expert_layers} layers"
    yield _row("weights", plan.weights, split if plan.expert_layers else "")
    if plan.caches:
        yield _row("caches", plan.caches, f"for a context of {plan.context} tokens")
    yield _row("scratch", plan.scratch, f"for chunks of {plan.own_chunk} tokens")
    if plan.expert_cache:
        yield _row(
            "expert cache",
            plan.expert_cache,
            f"for {plan.cached_share:.0%} of those on {'disk' if plan.disk_experts else 'the host'}",
        )
    if plan.borrowed:
        yield _row("  it lends", plan.borrowed, f"to a long prompt, for chunks of {plan.chunk} tokens")
    yield _row("total", plan.total, f"of {format_size(plan.available)} available")
    if last and plan.token_bytes:
        yield _row("a token reads", plan.token_bytes)
    if plan.disk_experts:
        available = f"of {format_size(plan.host_available)} available"
        yield _row(
            "cache in RAM", plan.host_experts, f"for {plan.ram_share:.0%} of those on disk, {available}"
        )
        yield _row("experts on disk", plan.disk_experts)
    elif plan.host_experts:
        yield _row(
            "experts on the host", plan.host_experts, f"of {format_size(plan.host_available)} available"
        )
