"""The one generation loop. Plain decoding is the window with no drafts."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from hipfire_cli.architectures.model import Model
from hipfire_cli.speculation.drafters import Drafter
from hipfire_cli.speculation.ngrams import NgramPool
from hipfire_cli.speculation.policy import Policy
from hipfire_cli.speculation.rows import score_rows
from hipfire_cli.speculation.verification import Draft, Referee
from hipfire_cli.speculation.window import Source, Window


@dataclass
class Loop:
    """One request: `prefill`, then `decode`. It never looks at what a token means; the caller stops it."""

    model: Model
    referee: Referee
    policy: Policy
    drafter: Drafter | None = None
    pool: NgramPool | None = None
    prepass: bool = True
    clock: Callable[[], float] = time.perf_counter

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
        if self.pool:
            self.pool.propose(tokens)  # Indexes the prompt now, so that no window is charged for it.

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

    def _draft(self, tokens: list[int], fresh: int, room: int) -> tuple[Source, list[Draft]]:
        guess = self.pool.propose(tokens) if self.pool else []
        choice = self.policy.choose(room, guess)
        if self.drafter and not self.policy.retirement:
            if choice.depth and not choice.ngram:
                return self.drafter.source, self.drafter.draft(tokens, fresh, choice.depth, self.referee)
            self.drafter.follow(tokens, fresh)
        return "ngram", [Draft(token, {token: 1.0}) for token in guess[: choice.depth]]
