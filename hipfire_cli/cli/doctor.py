"""`hipfire doctor`: the machine's devices, and whether each one computes correctly."""

from dataclasses import asdict
from typing import TYPE_CHECKING

import click
from click.exceptions import Exit

from hipfire_cli.cli import flags
from hipfire_cli.cli.flags import flag
from hipfire_cli.cli.terminal import print_json, print_section

if TYPE_CHECKING:
    from hipfire_cli.measure.self_test import Check
    from hipfire_cli.measure.system import System

FEWEST_TOKENS, REFERENCE_TOKENS = 16, 768


@flag("--device", "Test only cpu, hip, cuda, a card such as hip:1, or a split such as hip:0,cpu.", type=str)
@flag(
    "--tokens",
    "How much of the reference text to use.",
    type=click.IntRange(FEWEST_TOKENS, REFERENCE_TOKENS),
    default=REFERENCE_TOKENS,
)
@flag("--timeout", "Seconds to wait for each device.", type=click.IntRange(1, 86400), default=600)
@flags.as_json
def doctor(device: str | None, tokens: int, timeout: int, as_json: bool) -> None:
    """List devices and runtimes, and test each device on the built-in model.

    Examples:
        hipfire doctor
        hipfire doctor --device cpu --json
    """
    from hipfire_cli.measure.self_test import check_device
    from hipfire_cli.measure.system import describe

    system = describe()
    tested = system.usable(device)
    if not as_json:
        _print_system(system)
    results = {}
    for name in tested:
        results[name] = check_device(name, tokens, timeout)
        if not as_json:
            _print_checks(name, results[name])
    failed = [name for name, checks in results.items() if not all(check.passed for check in checks)]
    failed += system.broken_runtimes if device is None else []
    if as_json:
        listed = {name: [asdict(check) for check in checks] for name, checks in results.items()}
        print_json({**asdict(system), "checks": listed, "passed": not failed})
    else:
        print(f"\nFailed: {', '.join(failed)}." if failed else f"\nPassed: {', '.join(tested)}.", flush=True)
    if failed:
        raise Exit(1)


def _print_system(system: "System") -> None:
    memory = f"{system.memory_bytes / 2**30:.1f} GiB"
    print_section(
        "System", [*system.versions.items(), ("kernels", ", ".join(system.kernels)), ("memory", memory)]
    )
    print_section("\nEnvironment", [*system.environment.items()])
    print_section("\nRuntimes", [*system.runtimes.items()])
    devices = []
    for found in system.devices:
        size = f"{found.memory_bytes / 2**30:.1f} GiB{' shared with the host' * found.integrated}"
        devices.append((found.id, found.problem or f"{found.name}, {found.target}, {size}"))
    print_section("\nDevices", devices)
    print_section("\nAdvice", [("-", advice) for advice in system.advice])


def _print_checks(device: str, checks: list["Check"]) -> None:
    rows = [(f"{'ok' if check.passed else 'FAILED':6}  {check.name}", check.detail) for check in checks]
    print_section(f"\nThe built-in model on {device}", rows)
