"""The engine: the public face of a loaded model."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self, cast

from hipfire_cli.backends.abi import DECODE_ROWS, NARROW_ROWS
from hipfire_cli.engine.arguments import check_limits, overridden, with_prefix_cache
from hipfire_cli.engine.generation import Generation
from hipfire_cli.engine.local_generation import LocalGeneration
from hipfire_cli.engine.options import Options
from hipfire_cli.engine.startup import find_files, load
from hipfire_cli.reporter import SILENT, Reporter
from hipfire_cli.settings import CacheType, Requantize, Settings, Spec
from hipfire_cli.text.messages import Message


class Engine:
    """A model on a device, running up to `parallel` requests at once. The arguments are named as the flags.

    `spec` decides which drafter is loaded, and is the default for requests. `settings` stands in for the
    HIPFIRE_* environment. `note` is given each warning, and `progress` a task's label, part done and total.
    """

    def __init__(
        self,
        model: str | Path | None = None,
        *,
        device: str | None = None,
        split: str | Sequence[int] | None = None,
        gpu_layers: int | None = None,
        context: int | None = None,
        threads: int | None = None,
        draft: str | Path | None = None,
        spec: Spec | None = None,
        expert_cache: int | None = None,
        requantize: Requantize | None = None,
        chat_template_file: str | Path | None = None,
        cache_type_k: CacheType | None = None,
        cache_type_v: CacheType | None = None,
        parallel: int = 1,
        cache_ram: int | None = None,
        cache_dir: str | Path | None = None,
        cache_disk: int | None = None,
        settings: Settings | None = None,
        note: Callable[[str], None] = SILENT.note,
        progress: Callable[[str, int, int], None] = SILENT.progress,
    ) -> None:
        check_limits(context, threads, parallel)
        settings = overridden(
            settings or Settings.from_environment(note=note),
            model,
            device,
            spec,
            expert_cache,
            requantize,
            chat_template_file,
            cache_type_k,
            cache_type_v,
            split,
            gpu_layers,
        )
        settings = with_prefix_cache(settings, cache_ram, cache_dir, cache_disk)
        reporter = Reporter(note, progress)
        files = find_files(draft, settings, reporter)
        # Below the stable API: for hipfire's own commands, server and measurements.
        self.loaded = load(
            files, settings, context=context, threads=threads, parallel=parallel, reporter=reporter
        )
        self.trace: Callable[[str], None] | None = None  # is given a line for each window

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
        return self._generation(prompt, options)

    def submit(self, prompt: str | Sequence[Message], options: Options | None = None) -> Generation:
        """Checks the request, and queues it beside the others. It moves on whenever the engine steps."""
        generation = self._generation(prompt, options)
        generation.submit()
        return generation

    def step(self) -> list[Generation]:
        """Moves every running request on. Returns those that have new tokens, or have ended."""
        return cast(list[Generation], self.loaded.scheduler.step())

    def catch_up(self) -> bool:
        """For idle moments: reads a little of a finished reply again, so that its next turn can reuse it.

        Returns whether there is more to read now.
        """
        return self.loaded.scheduler.catch_up()

    def cancel(self, generation: Generation) -> None:
        generation.close()

    @property
    def busy(self) -> bool:
        """Whether a step has work to do."""
        return any(not job.cancelled for job in self.loaded.scheduler.jobs)

    def check(self, prompt: str | Sequence[Message], options: Options) -> tuple[int, Options]:
        """Runs nothing. Returns the prompt's length in tokens, and the options with their defaults."""
        request = self.loaded.request(prompt, options)
        return len(request.ids), request.options

    def warm_up(self) -> None:
        """Does the slow first-time work of a request, and of passes that several share."""
        self.generate(".", Options(raw=True, max_tokens=1)).result()
        self.loaded.runner.warm_up(min(max(self.loaded.scheduler.pool.size, NARROW_ROWS), DECODE_ROWS))

    def _generation(self, prompt: str | Sequence[Message], options: Options | None) -> LocalGeneration:
        return LocalGeneration(
            self.loaded, self.loaded.request(prompt, options or Options()), trace=self.trace
        )

    def close(self) -> None:
        self.loaded.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
