"""The one generation loop. Plain decoding is the window with no drafts."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from hipfire_cli.architectures.model import MAX_ROWS, Model
from hipfire_cli.sampling.penalties import Penalties
from hipfire_cli.speculation.drafters import Drafter
from hipfire_cli.speculation.ngrams import NgramPool
from hipfire_cli.speculation.policy import Policy
from hipfire_cli.speculation.reuse import Markers, landmarks, waypoints
from hipfire_cli.speculation.rows import score_rows
from hipfire_cli.speculation.verification import Draft, Referee
from hipfire_cli.speculation.window import Source, Window


@dataclass
class Loop:
    """One request: `prefill`, then `decode`. It never looks at what a token means; the caller stops it.

    To reuse a prefix, it is `resume`, `decode` and then `keep_reply`.
    """

    model: Model
    referee: Referee
    policy: Policy
    drafter: Drafter | None = None
    pool: NgramPool | None = None
    prepass: bool = True
    clock: Callable[[], float] = time.perf_counter
    # A head cannot catch up later, so one whose cache is to be reused follows even when it does not draft.
    always_follow: bool = False
    _landmarks: set[int] = field(default_factory=set)

    def prefill(self, prompt: Sequence[int], progress: Callable[[int, int], None] | None = None) -> None:
        """Reads all but the last token, which is row 0 of the first window however that is drafted."""
        self.model.reset()
        if self.drafter:
            self.drafter.reset()
        tokens, end = [prompt[0]], len(prompt) - 1
        for start in range(0, end, self.model.chunk_rows):
            stop = min(start + self.model.chunk_rows, end)
            self.model.prefill(prompt[start:stop])
            tokens += prompt[start + 1 : stop + 1]
            if self.drafter:
                self.drafter.follow(tokens, stop - start)
            if progress:
                progress(stop, end)
        self._index(tokens)

    def resume(self, prompt: Sequence[int], markers: Markers, progress: Callable[[int, int], None]) -> int:
        """As `prefill`, from the furthest checkpoint, and leaving new ones. Returns the tokens spared."""
        model, end = self.model, len(prompt) - 1
        shared = model.checkpoints.shared(prompt)
        cached = model.resume(prompt[:end])  # One token is read again, for the head to draft from its state.
        tokens = list(prompt[: cached + 1])
        if self.drafter:
            self.drafter.resume(tokens)
        self._landmarks = landmarks(prompt, markers)
        # A model that rewinds stops only where the same prompt would resume, so that it gets the same bits.
        wanted = {end - 1} if model.can_rewind else self._landmarks | waypoints(cached, shared, end)
        cuts = sorted(cut for cut in wanted if cached < cut < end)
        for cut in [*cuts, end]:
            while (start := model.position) < cut:
                stop = min(start + model.chunk_rows, cut)
                self._read(prompt[start:stop])
                tokens += prompt[start + 1 : stop + 1]
                if self.drafter:
                    self.drafter.follow(tokens, stop - start)
                if stop in cuts or model.can_rewind:
                    self._keep(tokens)
                progress(stop - cached, end - cached)
        self._index(tokens)
        return cached

    def keep_reply(self, tokens: list[int], last: Window) -> None:
        """`tokens` are the prompt and as much of the reply as the caller took, which ends in `last`."""
        self.model.take_back(self.model.position - (len(tokens) - 1))
        if self.policy.retirement and not self.always_follow:
            self.drafter = None
        if self.drafter:
            self.drafter.follow(tokens, self.model.position - last.position)
        self._keep(tokens)

    def decode(self, prompt: Sequence[int], limit: int) -> Iterator[Window]:
        """Windows that emit `limit` tokens in all. The prompt and those must fit the context."""
        model, policy, referee, clock = self.model, self.policy, self.referee, self.clock
        tokens, end = list(prompt), len(prompt) + limit
        fresh = min(model.position, 1)
        while len(tokens) < end:
            position, started = model.position, clock()
            source, drafts = self._draft(tokens, fresh, room=end - len(tokens) - 1)
            ids = [draft.token for draft in drafts]
            drafted = clock()

            rows = score_rows(model, tokens, ids, referee.sampler.penalties, prepass=self.prepass)
            emitted = referee.judge(drafts, rows)
            fresh = len(emitted)
            model.commit(fresh)
            tokens += emitted

            draft_ms, verify_ms = 1000 * (drafted - started), 1000 * (clock() - drafted)
            window = Window(source if drafts else "ar", position, ids, emitted, draft_ms, verify_ms)
            policy.record(window)
            yield window

    def _read(self, ids: Sequence[int]) -> None:
        """A few tokens are far quicker through a decode pass, which is recorded already."""
        if len(ids) > MAX_ROWS:
            self.model.prefill(ids)
        else:
            self.model.candidates(ids, Penalties(), ())
            self.model.commit(len(ids))

    def _keep(self, tokens: list[int]) -> None:
        self.model.keep(tokens[-1], self._landmarks)
        if self.drafter:
            self.drafter.keep(self._landmarks)

    def _index(self, prompt: list[int]) -> None:
        if self.pool:
            self.pool.propose(prompt)  # Now, so that no window is charged for it.

    def _draft(self, tokens: list[int], fresh: int, room: int) -> tuple[Source, list[Draft]]:
        guess = self.pool.propose(tokens) if self.pool else []
        choice = self.policy.choose(room, guess)
        if self.drafter and (not self.policy.retirement or self.always_follow):
            if choice.depth and not choice.ngram:
                return self.drafter.source, self.drafter.draft(tokens, fresh, choice.depth, self.referee)
            self.drafter.follow(tokens, fresh)
        return "ngram", [Draft(token, {token: 1.0}) for token in guess[: choice.depth]]
