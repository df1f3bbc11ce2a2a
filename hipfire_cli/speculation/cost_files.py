"""Calibrated cost tables on disk: one versioned JSON file for each device, model and expert placement."""

import hashlib
import json
import math
import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from hipfire_cli import __version__
from hipfire_cli.settings import MAX_DEPTH
from hipfire_cli.speculation.costs import CostTable

FORMAT = 1


@dataclass(frozen=True)
class CostFile:
    """The place of one table. `weights` and `drafter` fingerprint the files that the times depend on."""

    directory: Path
    device: str
    model: str
    placement: str
    state_quant: str
    weights: str
    drafter: str | None

    @property
    def path(self) -> Path:
        digest = hashlib.sha256(json.dumps(self._owner).encode()).hexdigest()[:12]
        label = re.sub(r"[^a-z0-9]+", "-", self.model.lower())[:60].strip("-")
        return self.directory / f"{label}-{digest}.json"

    @property
    def _owner(self) -> dict[str, str]:
        return {
            "device": self.device,
            "model": self.model,
            "placement": self.placement,
            "state_quant": self.state_quant,
        }

    def save(self, table: CostTable) -> None:
        """A reader sees the old table or the new one, never a part."""
        content = {
            "format": FORMAT,
            "hipfire": __version__,
            **self._owner,
            "weights": self.weights,
            "drafter": self.drafter,
            "rows_ms": table.rows_ms,
            "draft_ms": table.draft_ms,
        }
        self.directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.directory) as scratch:
            partial = Path(scratch, "table")
            with partial.open("w", encoding="utf-8") as file:
                file.write(json.dumps(content, indent=2) + "\n")
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path)

    def load(self, draft_share: float, note: Callable[[str], None]) -> CostTable | None:
        """The saved table, if sound. If it timed another drafter, `draft_share` of an AR step stands in."""
        try:
            content = json.loads(self.path.read_bytes())
            problem = self._staleness(content)
            if not problem:
                rows_ms, draft_ms = _checked_times(content["rows_ms"], content["draft_ms"])
                if content["drafter"] != self.drafter:
                    draft_ms = draft_share * rows_ms[0]
                return CostTable(rows_ms, draft_ms, "calibrated")
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            problem = f"it cannot be read ({error.strerror})"
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            problem = "it is damaged"
        note(f"Ignoring the cost table {self.path}: {problem}. `hipfire calibrate` writes a new one.")
        return None

    def _staleness(self, content: dict[str, object]) -> str | None:
        if content["format"] != FORMAT:
            return "it is in a format that this version of hipfire does not know"
        if any(content[key] != value for key, value in {**self._owner, "weights": self.weights}.items()):
            return "it is stale, as the model or the device has changed since"
        return None


def _checked_times(rows_ms: list[float], draft_ms: float) -> tuple[tuple[float, ...], float]:
    sound = all(math.isfinite(ms) for ms in (*rows_ms, draft_ms)) and min(rows_ms) > 0 and draft_ms >= 0
    if not sound or len(rows_ms) != MAX_DEPTH + 1:
        raise ValueError("impossible times")
    return tuple(map(float, rows_ms)), float(draft_ms)
