"""`hipfire serve`: the model behind an HTTP API like OpenAI's and Anthropic's."""

import signal
from dataclasses import replace
from importlib.util import find_spec
from typing import Annotated, NoReturn

from typer import Option

from hipfire_cli.cli import flags
from hipfire_cli.cli.flags import CacheFlags, ModelFlags, ReplyFlags
from hipfire_cli.cli.terminal import Terminal, print_json
from hipfire_cli.errors import HipfireError, UsageError
from hipfire_cli.settings import MOST_PARALLEL, Settings

SERVER = "Server"


def serve(
    *,
    host: Annotated[str, Option(help="The address to listen on.", rich_help_panel=SERVER)] = "127.0.0.1",
    port: Annotated[
        int, Option(min=0, max=65535, help="The port; 0 takes any that is free.", rich_help_panel=SERVER)
    ] = 8080,
    api_key: Annotated[
        str | None,
        Option(help="Require this key. HIPFIRE_API_KEY keeps it out of ps.", rich_help_panel=SERVER),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        Option(help="Admit web pages from this origin, or * for all. Repeatable.", rich_help_panel=SERVER),
    ] = None,
    parallel: Annotated[
        int, Option(min=1, max=MOST_PARALLEL, help="How many requests run at once.", rich_help_panel=SERVER)
    ] = 4,
    queue: Annotated[
        int, Option(min=0, help="How many requests may wait; more get 429.", rich_help_panel=SERVER)
    ] = 16,
    max_body: Annotated[int, Option(min=1, help="The largest request, in MiB.", rich_help_panel=SERVER)] = 8,
    loading: ModelFlags,
    caching: CacheFlags,
    replying: ReplyFlags,
    quiet: flags.QuietFlag = False,
    as_json: flags.JsonFlag = False,
) -> None:
    """Serve the model over HTTP, with OpenAI's and Anthropic's APIs.

    The flags that shape a reply are defaults, for requests that do not set their own.

    Examples:
        hipfire serve -m smollm2:360m
        hipfire serve -m flash-next -c 65536 --port 8000 --reasoning-effort low
        hipfire serve --parallel 8 --cache-dir ~/.cache/hipfire/prefixes
        hipfire serve --host 0.0.0.0 --api-key "$KEY"
    """
    defaults = replace(replying.options(), reuse_prefix=True)
    if api_key is not None and not api_key.strip():
        raise UsageError("--api-key is empty. Give a key, or leave the flag out.")
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise HipfireError("Serving needs FastAPI and uvicorn: pip install 'hipfire-cli[serve]'")
    from hipfire_cli.server.app import Config, listening

    with Terminal(quiet=quiet) as terminal:
        settings = caching.applied_to(Settings.from_environment(note=terminal.warn))
        config = Config(
            host=host,
            port=port,
            api_key=api_key.strip() if api_key else settings.api_key,
            origins=[origin.rstrip("/") for origin in allow_origin or ()],
            queue=queue,
            body_bytes=max_body << 20,
            defaults=defaults,
            log=terminal.inform,
            note=terminal.warn,
        )
        before = signal.signal(signal.SIGTERM, _terminate)
        try:
            with (
                listening(config) as (url, requests),
                loading.open(replying.spec, settings, terminal, parallel) as engine,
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
        except _Terminated:
            pass
        finally:
            signal.signal(signal.SIGTERM, before)


class _Terminated(BaseException):
    """Like KeyboardInterrupt it passes every handler, but it is the normal way to end a service."""


def _terminate(*_: object) -> NoReturn:
    raise _Terminated
