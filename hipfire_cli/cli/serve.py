"""`hipfire serve`: models behind an HTTP API like OpenAI's and Anthropic's."""

from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import click

from hipfire_cli.cli import flags
from hipfire_cli.cli.flags import flag
from hipfire_cli.cli.terminal import Terminal, print_json
from hipfire_cli.errors import HipfireError, UsageError
from hipfire_cli.reporter import Reporter
from hipfire_cli.settings import MODEL, PREFIX_CACHE, Settings
from hipfire_cli.system.child import Terminated, raise_on_termination

if TYPE_CHECKING:
    from hipfire_cli.server.router import Router

SERVER = "Server"
GRACE_S = 10  # that replies get to finish, after SIGTERM
_OF_ONE_MODEL = ("draft", "chat_template_file", "pooling", "split")


@flag("--host", "The address to listen on.", SERVER, type=str, default="127.0.0.1")
@flag("--port", "The port; 0 takes any that is free.", SERVER, type=click.IntRange(0, 65535), default=8080)
@flag("--api-key", "Require this key. HIPFIRE_API_KEY keeps it out of ps.", SERVER, type=str)
@flag(
    "--allow-origin",
    "Admit web pages from this origin, or * for all. Repeatable.",
    SERVER,
    type=str,
    multiple=True,
)
@flag("--parallel", "How many of a model's requests run at once. Default: 4.", SERVER, type=int)
@flag("--queue", "How many requests may wait; more get 429.", SERVER, type=click.IntRange(0), default=16)
@flag("--max-body", "The largest request, in MiB.", SERVER, type=click.IntRange(1), default=32)
@flag(
    "--keep-alive",
    "Unload a model that has been idle this long, such as 10m.",
    SERVER,
    type=str,
    metavar="TIME",
)
@flag(
    "-m --model models",
    "A model to serve, named as for `run`. Repeatable.",
    MODEL,
    type=str,
    multiple=True,
    metavar="MODEL",
)
@flags.shared(MODEL, PREFIX_CACHE, *flags.REPLY, but=["model"])
@flags.quiet
@flags.as_json
def serve(
    host: str,
    port: int,
    api_key: str | None,
    allow_origin: tuple[str, ...],
    models: tuple[str, ...],
    parallel: int | None,
    queue: int,
    max_body: int,
    quiet: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Serve models over HTTP, with OpenAI's and Anthropic's APIs.

    The flags that shape a reply are defaults, for requests that do not set their own. With
    several models, load flags apply to all, and each one's own go in its card.

    Examples:
        hipfire serve -m smollm2:360m
        hipfire serve -m flash-next -c 65536 --port 8000 --reasoning-effort low
        hipfire serve -m smollm2:360m -m all-minilm --keep-alive 30m
        hipfire serve --parallel 8 --cache-dir ~/.cache/hipfire/prefixes
        hipfire serve --host 0.0.0.0 --api-key "$KEY"
    """
    defaults = replace(flags.options(given), reuse_prefix=True)
    if api_key is not None and not api_key.strip():
        raise UsageError("--api-key is empty. Give a key, or leave the flag out.")
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise HipfireError("Serving needs FastAPI and uvicorn: pip install 'hipfire-cli[serve]'")
    from hipfire_cli.server.app import listening
    from hipfire_cli.server.config import Answering, Config
    from hipfire_cli.server.router import Router
    from hipfire_cli.server.sharing import sharing

    with Terminal(quiet=quiet) as terminal:
        settings = flags.settings(given, terminal).with_flags(parallel=parallel)
        config = Config(
            host=host,
            port=port,
            api_key=api_key.strip() if api_key else settings.api_key,
            origins=[origin.rstrip("/") for origin in allow_origin],
            queue=queue,
            body_bytes=max_body << 20,
            answering=Answering(defaults=defaults, tracebacks=settings.debug),
            log=terminal.inform,
            reporter=Reporter(terminal.warn, terminal.progress),
        )
        router = Router(_named(models, replace(settings, api_key=None)), config)
        restore = raise_on_termination()
        try:
            with suppress(Terminated), listening(router, config) as url, sharing(router):
                router.start()
                _announce(router, f"{url}/v1", terminal, as_json=as_json)
                with suppress(Terminated):  # which is the normal way to end a service
                    router.run()
                router.close(GRACE_S)
        finally:
            restore()


def _named(models: tuple[str, ...], settings: Settings) -> dict[str, Settings]:
    """Each model's settings, by its name as typed."""
    if len(set(models)) > 1:
        for name in (*_OF_ONE_MODEL, *["mmproj"] * (settings.mmproj != "off")):
            if getattr(settings, name):
                raise UsageError(
                    f"--{name.replace('_', '-')} suits only one model. Put it in that model's card."
                )
    names = models or [settings.model]
    return {name or "the model": settings.with_flags(model=name) for name in names}


def _announce(router: "Router", url: str, terminal: Terminal, *, as_json: bool) -> None:
    described: dict[str, object] = {"url": url, "models": list(router.slots)}
    if loaded := router.only and router.only.loaded:
        terminal.inform(f"{loaded.model} on {loaded.device}")
        terminal.line(f"Listening on {url}, with a context of {loaded.context} tokens.")
        described |= {
            "models": [loaded.model],
            "model": loaded.model,
            "device": loaded.device,
            "context": loaded.context,
        }
    else:
        terminal.line(
            f"Listening on {url}, with {len(router.slots)} models, which load as they are asked for."
        )
    if as_json:
        print_json(described)
