"""The arguments that say what to load: their limits, and how they override the settings."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

from hipfire_cli.engine.options import OptionError, check_range, check_spec
from hipfire_cli.settings import (
    MOST_CACHE_MIB,
    MOST_LAYERS,
    MOST_PARALLEL,
    CacheType,
    Requantize,
    Settings,
    Spec,
    checked_devices,
    layer_counts,
)

_MOST_THREADS = 1024


def check_limits(context: int | None, threads: int | None, parallel: int = 1) -> None:
    check_range("context", context, int, 2)
    check_range("threads", threads, int, 1, _MOST_THREADS)
    check_range("parallel", parallel or 0, int, 1, MOST_PARALLEL)


def overridden(
    settings: Settings,
    model: str | Path | None,
    device: str | None,
    spec: Spec | None,
    expert_cache: int | None = None,
    requantize: Requantize | None = None,
    chat_template_file: str | Path | None = None,
    cache_type_k: CacheType | None = None,
    cache_type_v: CacheType | None = None,
    split: str | Sequence[int] | None = None,
    gpu_layers: int | None = None,
) -> Settings:
    """Flags beat the environment."""
    check_spec(spec)
    check_range("expert_cache", expert_cache, int, 0, MOST_CACHE_MIB)
    choices = (
        ("requantize", requantize, Requantize),
        ("cache_type_k", cache_type_k, CacheType),
        ("cache_type_v", cache_type_v, CacheType),
    )
    for name, value, kind in choices:
        if value not in (None, *get_args(kind)):
            raise OptionError(name, f"must be one of {', '.join(get_args(kind))}, not {value!r:.80}")
    return replace(
        _with_devices(settings, device, split, gpu_layers),
        model=settings.model if model is None else str(model),
        spec=spec or settings.spec,
        expert_cache_mib=settings.expert_cache_mib if expert_cache is None else expert_cache,
        cache_type_k=cache_type_k or settings.cache_type_k,
        cache_type_v=cache_type_v or settings.cache_type_v,
        requantize=requantize or settings.requantize,
        chat_template_file=Path(chat_template_file).expanduser().absolute()
        if chat_template_file
        else settings.chat_template_file,
    )


def _with_devices(
    settings: Settings, device: str | None, split: str | Sequence[int] | None, gpu_layers: int | None
) -> Settings:
    """The environment's split is for the environment's devices."""
    check_range("gpu_layers", gpu_layers, int, 0, MOST_LAYERS)
    if gpu_layers == 0:
        if device is not None:
            raise OptionError("gpu_layers", "of 0 means --device cpu, so give only one of them")
        device = "cpu"
    if device is not None:
        settings = replace(settings, device=checked_devices(device), split=None)
    try:
        text = ",".join(map(str, split)) if isinstance(split, list | tuple) else str(split)
        counts = settings.split if split is None else layer_counts(text)
    except ValueError as expected:
        raise OptionError("split", f"must be {expected}, not {split!r:.80}") from None
    return replace(settings, split=counts, gpu_layers=gpu_layers or settings.gpu_layers)


def with_prefix_cache(
    settings: Settings, cache_ram: int | None, cache_dir: str | Path | None, cache_disk: int | None
) -> Settings:
    check_range("cache_ram", cache_ram, int, 0, MOST_CACHE_MIB)
    check_range("cache_disk", cache_disk, int, 1, MOST_CACHE_MIB)
    if cache_dir is not None and not (isinstance(cache_dir, str | Path) and cache_dir):
        raise OptionError("cache_dir", f"must be a path, not {cache_dir!r:.80}")
    folder = settings.cache_dir if cache_dir is None else Path(cache_dir).expanduser()
    if cache_disk and not folder:
        raise OptionError("cache_disk", "bounds --cache-dir, which is not given")
    return replace(
        settings,
        cache_ram_mib=settings.cache_ram_mib if cache_ram is None else cache_ram,
        cache_dir=folder and folder.absolute(),
        cache_disk_mib=cache_disk or settings.cache_disk_mib,
    )
