"""The engine: the public face of a loaded model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self, get_args

from hipfire_cli.engine.generation import Generation
from hipfire_cli.engine.options import OptionError, Options, check_range, check_spec
from hipfire_cli.engine.startup import find_files, load
from hipfire_cli.reporter import SILENT, Reporter
from hipfire_cli.settings import MOST_CACHE_MIB, Requantize, Settings, Spec
from hipfire_cli.text.messages import Message

_MOST_THREADS = 1024


class Engine:
    """A model on a device, serving one request at a time. The arguments are the flags of the same names.

    `spec` decides which drafter is loaded, and is the default for requests. `settings` stands in for the
    HIPFIRE_* environment. `note` is given each warning, and `progress` a task's label, part done and total.
    """

    def __init__(
        self,
        model: str | Path | None = None,
        *,
        device: str | None = None,
        context: int | None = None,
        threads: int | None = None,
        draft: str | Path | None = None,
        spec: Spec | None = None,
        expert_cache: int | None = None,
        requantize: Requantize | None = None,
        settings: Settings | None = None,
        note: Callable[[str], None] = SILENT.note,
        progress: Callable[[str, int, int], None] = SILENT.progress,
    ) -> None:
        check_limits(context, threads)
        settings = overridden(
            settings or Settings.from_environment(note=note), model, device, spec, expert_cache, requantize
        )
        reporter = Reporter(note, progress)
        files = find_files(draft, settings, reporter)
        # Below the stable API: for hipfire's own commands, server and measurements.
        self.loaded = load(files, settings, context=context, threads=threads, reporter=reporter)

    @property
    def model(self) -> str:
        return self.loaded.source.name

    @property
    def device(self) -> str:
        return self.loaded.device

    @property
    def context(self) -> int:
        return self.loaded.runner.context

    def generate(self, prompt: str | Sequence[Message], options: Options | None = None) -> Generation:
        """Checks the request now; it runs as it is read. Messages have a `role` and a `content`."""
        return Generation(self.loaded, self.loaded.request(prompt, options or Options()))

    def close(self) -> None:
        self.loaded.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def check_limits(context: int | None, threads: int | None) -> None:
    check_range("context", context, int, 2)
    check_range("threads", threads, int, 1, _MOST_THREADS)


def overridden(
    settings: Settings,
    model: str | Path | None,
    device: str | None,
    spec: Spec | None,
    expert_cache: int | None = None,
    requantize: Requantize | None = None,
) -> Settings:
    """Flags beat the environment."""
    check_spec(spec)
    check_range("expert_cache", expert_cache, int, 0, MOST_CACHE_MIB)
    if requantize not in (None, *get_args(Requantize)):
        raise OptionError(
            "requantize", f"must be one of {', '.join(get_args(Requantize))}, not {requantize!r:.80}"
        )
    return replace(
        settings,
        model=settings.model if model is None else str(model),
        device=settings.device if device is None else device.lower(),
        spec=spec or settings.spec,
        expert_cache_mib=settings.expert_cache_mib if expert_cache is None else expert_cache,
        requantize=requantize or settings.requantize,
    )
