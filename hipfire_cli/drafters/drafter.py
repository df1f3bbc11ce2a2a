"""What every kind of drafter offers the decoding loop."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from hipfire_cli.runtime.sequence import Sequence
from hipfire_cli.sampling import Candidates, Distribution, Penalties, Sampler
from hipfire_cli.settings import DEFAULT_DEPTH, MAX_DEPTH


class Draft(NamedTuple):
    """A proposed token, the distribution q that it was drawn from, and how sure the drafter was.

    The confidence, from 0 to 1, is that of its whole row, and never depends on which token was drawn.
    """

    token: int
    q: Distribution
    confidence: float = 1.0


class DraftSampler(Protocol):
    """A request's way to turn a drafter's logits into a draft."""

    sampler: Sampler

    @property
    def penalties(self) -> Penalties: ...

    def upcoming(self, count: int) -> list[int]:
        """The keys of the noise that this window's first `count` drafts will be drawn by."""

    def draft(self, candidates: Candidates) -> Draft:
        """Draws a draft from `candidates`, which have had their penalties."""


class Drafter(ABC):
    """Guesses tokens ahead. It holds weights only: what it knows of a conversation is in that `Sequence`.

    While it is in use, it gets a call of `observe` or `propose` after each prefill of the target's, and
    before the taps of other rows are gone. The target has then read `sequence.tokens[: sequence.position]`,
    and reads the token at that position next.
    """

    name: str  # in traces and in a result's `speculation.mode`
    step_cost: float  # a guess at one draft, in plain decoding steps, for use until it is calibrated
    block_cost = 0.0  # and at what it spends on a window, however few its drafts
    usual_depth, most_depth = DEFAULT_DEPTH, MAX_DEPTH
    taps: tuple[int, ...] = ()  # the target's layers whose input it reads; see `Runner.tapped`
    drafts_at_once = False  # it pays for all `depth` drafts, however few are read

    @abstractmethod
    def observe(self, sequence: Sequence) -> None:
        """Catches up with the committed rows."""

    @abstractmethod
    def propose(self, sequence: Sequence, depth: int, sampler: DraftSampler) -> Iterable[Draft]:
        """Catches up, and guesses up to `depth` tokens after the last of the sequence.

        The loop asks for the first, may stop after any, and closes a generator before the target's pass.
        Whether a draft is given must not depend on the token drawn for it, or on later ones.
        A `NotANumberError`, its own or the sampler's, ends its drafts and retires it.
        """

    def warm_up(self, rows: int) -> None:  # noqa: B027
        """Does any slow first-time work for following passes of up to `rows` rows."""
