"""`hipfire serve`: the model behind an HTTP API like OpenAI's and Anthropic's."""

from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import click

from hipfire_cli.cli import flags
from hipfire_cli.cli.flags import flag
from hipfire_cli.cli.terminal import Terminal, print_json
from hipfire_cli.errors import HipfireError, UsageError
from hipfire_cli.settings import MODEL, PREFIX_CACHE
from hipfire_cli.system.child import Terminated, raise_on_termination

SERVER = "Server"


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
@flag("--parallel", "How many requests run at once.", SERVER, type=int, default=4)
@flag("--queue", "How many requests may wait; more get 429.", SERVER, type=click.IntRange(0), default=16)
@flag("--max-body", "The largest request, in MiB.", SERVER, type=click.IntRange(1), default=32)
@flags.shared(MODEL, PREFIX_CACHE, *flags.REPLY)
@flags.quiet
@flags.as_json
def serve(
    host: str,
    port: int,
    api_key: str | None,
    allow_origin: tuple[str, ...],
    parallel: int,
    queue: int,
    max_body: int,
    quiet: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Serve the model over HTTP, with OpenAI's and Anthropic's APIs.

    The flags that shape a reply are defaults, for requests that do not set their own.

    Examples:
        hipfire serve -m smollm2:360m
        hipfire serve -m flash-next -c 65536 --port 8000 --reasoning-effort low
        hipfire serve --parallel 8 --cache-dir ~/.cache/hipfire/prefixes
        hipfire serve --host 0.0.0.0 --api-key "$KEY"
    """
    defaults = replace(flags.options(given), reuse_prefix=True)
    if api_key is not None and not api_key.strip():
        raise UsageError("--api-key is empty. Give a key, or leave the flag out.")
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise HipfireError("Serving needs FastAPI and uvicorn: pip install 'hipfire-cli[serve]'")
    from hipfire_cli.server.app import Config, listening

    with Terminal(quiet=quiet) as terminal:
        settings = flags.settings(given, terminal).with_flags(parallel=parallel)
        config = Config(
            host=host,
            port=port,
            api_key=api_key.strip() if api_key else settings.api_key,
            origins=[origin.rstrip("/") for origin in allow_origin],
            queue=queue,
            body_bytes=max_body << 20,
            defaults=defaults,
            log=terminal.inform,
            note=terminal.warn,
            tracebacks=settings.debug,
        )
        restore = raise_on_termination()
        try:
            with (
                listening(config) as (url, requests),
                flags.open_engine(settings, terminal) as engine,
            ):
                requests.start(engine)
                terminal.line(f"Listening on {url}/v1, with a context of {engine.context} tokens.")
                if as_json:
                    loaded = {"model": engine.model, "device": engine.device, "context": engine.context}
                    print_json({"url": f"{url}/v1", **loaded})
                try:
                    requests.run()
                finally:
                    requests.stop()  # before the engine closes, which may take a while to save its cache
        except Terminated:  # which is the normal way to end a service
            pass
        finally:
            restore()
