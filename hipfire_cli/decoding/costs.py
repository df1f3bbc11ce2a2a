"""Cost tables: what a window takes on one device with one model, and the files that keep calibrated ones."""

import hashlib
import json
import math
import re
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from hipfire_cli import __version__
from hipfire_cli.settings import MAX_DEPTH
from hipfire_cli.system.files import replacing

CostSource = Literal["calibrated", "published", "generic"]

FORMAT = 2
BASIC_ROWS = 8  # that every table has, and that its line is fitted to
GENERIC_ROW_SHARE = 0.2  # of an AR step, for each further row


@dataclass(frozen=True)
class CostTable:
    """A window's times: `rows_ms[k]` is a pass of k + 1 rows with its sampling, `draft_ms` a draft step.

    A block drafter also takes `block_ms` for a window, however few its drafts.
    """

    rows_ms: tuple[float, ...]
    draft_ms: float
    source: CostSource
    block_ms: float = 0.0

    @classmethod
    def from_line(
        cls, base_ms: float, per_row_ms: float, draft_ms: float, source: CostSource, block_ms: float = 0.0
    ) -> "CostTable":
        rows_ms = tuple(base_ms + per_row_ms * extra for extra in range(MAX_DEPTH + 1))
        return cls(rows_ms, draft_ms, source, block_ms)

    @classmethod
    def generic(cls, draft_share: float, block_share: float = 0.0) -> "CostTable":
        """A table for any device. Only ratios steer decisions, so an AR step is simply 1."""
        return cls.from_line(1.0, GENERIC_ROW_SHARE, draft_share, "generic", block_share)

    def window_ms(self, depth: int, *, free_drafts: bool = False) -> float:
        return self.rows_ms[depth] + (
            0.0 if free_drafts or not depth else self.block_ms + depth * self.draft_ms
        )

    def break_even(self, depth: int, *, free_drafts: bool = False) -> float:
        """The tokens that a window must emit to match AR, which is its cost in AR steps."""
        return self.window_ms(depth, free_drafts=free_drafts) / self.rows_ms[0]

    def shared_by(self, requests: int) -> "CostTable":
        """One request's table when each of `requests` has a row in the pass.

        It pays its share of those rows, and all that its drafts add. Noise must not make a row a gain.
        """
        shared = self.rows_ms[requests - 1]
        rows_ms = (shared / requests + max(ms - shared, 0) for ms in self.rows_ms[requests - 1 :])
        return replace(self, rows_ms=tuple(rows_ms))

    def fit(self) -> tuple[float, float]:
        """Base and per-row milliseconds of the least-squares line through the basic rows."""
        per_row_ms, base_ms = statistics.linear_regression(range(BASIC_ROWS), self.rows_ms[:BASIC_ROWS])
        return base_ms, per_row_ms

    def extended(self) -> "CostTable":
        """A copy with the rows that it lacks from its fit. Noise can tilt that, but no row is free."""
        base_ms, per_row_ms = self.fit()
        missing = range(len(self.rows_ms), MAX_DEPTH + 1)
        fitted = (max(base_ms + per_row_ms * extra, min(self.rows_ms)) for extra in missing)
        return replace(self, rows_ms=(*self.rows_ms, *fitted))

    def as_json(self) -> dict[str, object]:
        return {"rows_ms": self.rows_ms, "draft_ms": self.draft_ms, "block_ms": self.block_ms}


@dataclass(frozen=True)
class CostFile:
    """The JSON file for one device, model and expert placement.

    `weights` and `drafter` fingerprint the files that the times depend on.
    """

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
            **table.as_json(),
        }
        self.directory.mkdir(parents=True, exist_ok=True)
        with replacing(self.path) as partial:
            partial.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    def load(
        self, draft_share: float, note: Callable[[str], None], block_share: float = 0.0
    ) -> CostTable | None:
        """The saved table, if sound. If it timed another drafter, these shares of an AR step stand in."""
        try:
            content = json.loads(self.path.read_bytes())
            problem = self._staleness(content)
            if not problem:
                table = _checked_table(content)
                if content["drafter"] != self.drafter:
                    ar_ms = table.rows_ms[0]
                    table = replace(table, draft_ms=draft_share * ar_ms, block_ms=block_share * ar_ms)
                return table.extended()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            problem = f"it cannot be read ({error.strerror})"
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            problem = "it is damaged"
        note(f"Ignoring the cost table {self.path}: {problem}. `hipfire calibrate` writes a new one.")
        return None

    def _staleness(self, content: dict[str, object]) -> str | None:
        if content["format"] not in (1, FORMAT):
            return "it is in a format that this version of hipfire does not know"
        if any(content[key] != value for key, value in {**self._owner, "weights": self.weights}.items()):
            return "it is stale, as the model or the device has changed since"
        return None


def _checked_table(content: dict[str, Any]) -> CostTable:
    rows_ms = *content["rows_ms"], *content.get("wide_rows_ms", [])  # Format 1 has rows 9 to 16 apart.
    draft_ms, block_ms = drafting = content["draft_ms"], content.get("block_ms", 0.0)
    sound = all(math.isfinite(ms) for ms in (*rows_ms, *drafting)) and min(rows_ms) > 0 and min(drafting) >= 0
    if not sound or not BASIC_ROWS <= len(rows_ms) <= MAX_DEPTH + 1:
        raise ValueError("impossible times")
    return CostTable(tuple(map(float, rows_ms)), float(draft_ms), "calibrated", float(block_ms))
