"""What a caller and a resident model agree on. After the JSON greeting, messages are pickled tuples.

| To the resident | Its answers |
|---|---|
| (greeting) | `note` and `progress` while it loads; then an `answer` with model, device and context |
| `check`, prompt, options | An `answer` with the prompt's length and the filled options |
| `submit`, number, prompt, options, trace | An `answer`; and `piece` and `end` with that number |
| `cancel`, number | |

An answer may be an exception. `note`, `progress` and `trace` may come at any time.
"""

import hashlib
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import hipfire_cli
from hipfire_cli.kernel_files import FOLDER
from hipfire_cli.settings import Settings

# Others' variables that decide which card or which files a name means.
_ENVIRONMENT = (
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
    *("HSA_OVERRIDE_GFX_VERSION", "HF_HOME", "HF_HUB_CACHE", "HF_ENDPOINT", "XDG_CACHE_HOME"),
)


@dataclass(frozen=True)
class Load:
    """All that decides what is loaded. `settings` has the model, the device and their like from the flags."""

    settings: Settings
    context: int | None
    threads: int | None
    draft: str | None

    @property
    def key(self) -> object:
        """A name counts as typed, since results repeat it. If it is a path, so does where it leads."""
        settings = replace(self.settings, keep_alive_s=None, api_key=None, debug=False, home=None)
        names = [os.path.expanduser(name) for name in (settings.model, self.draft) if name]  # noqa: PTH111
        places = [Path(name).absolute() for name in names if os.path.lexists(name)]
        return asdict(replace(self, settings=settings)), places, [os.environ.get(n) for n in _ENVIRONMENT]


def code_stamp() -> str:
    """Differs once hipfire has been upgraded, edited or rebuilt."""
    package = Path(hipfire_cli.__file__).parent
    files = sorted(
        [*package.glob("*.py"), *package.glob("*/*.py"), *package.glob("*/*/*.py"), *FOLDER.glob("*/*")]
    )
    return hashlib.sha256(repr([(str(file), file.stat().st_mtime_ns) for file in files]).encode()).hexdigest()
