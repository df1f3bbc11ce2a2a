"""The drafters that cost time: the model's own MTP head, and a smaller model."""

from collections.abc import Container, Sequence
from typing import Literal, Protocol

from hipfire_cli.architectures.model import Head, Model
from hipfire_cli.sampling.candidates import Candidates
from hipfire_cli.sampling.penalties import penalize_candidates
from hipfire_cli.settings import MAX_DEPTH
from hipfire_cli.speculation.costs import GENERIC_HEAD_SHARE
from hipfire_cli.speculation.rows import score_rows
from hipfire_cli.speculation.verification import Draft, Referee


class Drafter(Protocol):
    """Until it is retired, a drafter gets one call of `follow` or `draft` after each pass of the target.

    `tokens` ends with the token that the target reads next. The last `fresh` rows that the target committed
    come from its latest pass, whose hidden states are still on the device for a drafter that wants them.
    A drafter may make its drafts one by one or all in one pass, and may return fewer than were asked for.
    """

    source: Literal["mtp", "model"]
    step_share: float
    """A guess at one draft step, in AR steps, for use until it is calibrated."""

    def warm_up(self) -> None: ...

    def reset(self) -> None: ...

    def resume(self, tokens: Sequence[int]) -> None:
        """The target has gone back to a checkpoint, and reads the last of `tokens` next."""

    def keep(self, spared: Container[int]) -> None:
        """The target is making a checkpoint, and this drafter has followed it there."""

    def follow(self, tokens: list[int], fresh: int) -> None:
        """Keeps in step without drafting."""

    def draft(self, tokens: list[int], fresh: int, depth: int, referee: Referee) -> list[Draft]: ...


class HeadDrafter:
    source: Literal["mtp", "model"] = "mtp"
    step_share = GENERIC_HEAD_SHARE

    def __init__(self, head: Head) -> None:
        self._head = head

    def warm_up(self) -> None:
        """The head is warmed up with its trunk."""

    def reset(self) -> None:
        """The head is reset with its trunk."""

    def resume(self, tokens: Sequence[int]) -> None:
        """The trunk's checkpoints cover the head."""

    def keep(self, spared: Container[int]) -> None:
        """The trunk's checkpoints cover the head."""

    def follow(self, tokens: list[int], fresh: int) -> None:
        if fresh:
            self._head.absorb(tokens[-fresh:])

    def draft(self, tokens: list[int], fresh: int, depth: int, referee: Referee) -> list[Draft]:
        if not fresh:  # After a one-token prompt the trunk has produced no state to draft from.
            return []
        penalties = referee.sampler.penalties
        history = tokens[-penalties.window :] if penalties.active else []
        candidates = self._head.propose(tokens[-fresh:])
        drafts: list[Draft] = []
        while True:
            drafts.append(referee.propose(penalize_candidates(candidates, history, penalties)))
            if len(drafts) == depth:
                return drafts
            history.append(drafts[-1].token)
            candidates = self._head.extend(drafts[-1].token)


class ModelDrafter:
    """A smaller model with the target's tokenizer. Their vocabularies may be padded differently."""

    source: Literal["mtp", "model"] = "model"

    def __init__(self, model: Model, target: Model, *, prepass: bool) -> None:
        self.step_share = model.token_bytes / target.token_bytes
        self._model = model
        self._target_vocabulary = target.vocabulary
        self._prepass = prepass
        self._tokens: list[int] = []  # The request so far, as this model can read it.
        self._guesses: list[int] = []  # Drafts committed beyond those tokens, to be kept or rewound.

    def warm_up(self) -> None:
        self._model.warm_up(range(1, min(MAX_DEPTH + 1, self._model.context) + 1))

    def reset(self) -> None:
        self._model.reset()
        self._tokens, self._guesses = [], []

    def resume(self, tokens: Sequence[int]) -> None:
        """It has checkpoints of its own, and catches up from them when it next follows."""
        self._tokens, self._guesses = self._readable(tokens), []
        self._model.resume(self._tokens)

    def keep(self, spared: Container[int]) -> None:
        if 0 < self._model.position < self._model.context:
            self._model.keep(self._tokens[self._model.position], spared)

    def follow(self, tokens: list[int], fresh: int) -> None:
        """A short backlog waits, since the next draft's first pass takes it almost for free."""
        model, known = self._model, len(self._tokens)
        self._tokens += self._readable(tokens[known:])
        if self._guesses:
            pairs = zip(self._guesses, tokens[known:-1], strict=False)
            kept = next((index for index, (guess, token) in enumerate(pairs) if guess != token), MAX_DEPTH)
            model.rewind(min(model.position, known + kept, len(tokens) - 1))
            self._guesses = []
        end = min(len(tokens) - 1, model.context)
        if end - model.position > MAX_DEPTH:
            for start in range(model.position, end, model.chunk_rows):
                model.prefill(self._tokens[start : min(start + model.chunk_rows, end)])

    def draft(self, tokens: list[int], fresh: int, depth: int, referee: Referee) -> list[Draft]:
        self.follow(tokens, fresh)
        model, sequence, known = self._model, self._tokens, len(tokens)
        drafts: list[Draft] = []
        for _ in range(min(depth, model.context - known + 1)):
            *_, last = score_rows(model, sequence, [], referee.sampler.penalties, prepass=self._prepass)
            # Recurrent state cannot be rewound, so such a model is fed its drafts again at each step.
            model.commit((len(sequence) if model.can_rewind else known) - model.position)
            usable = self._in_target_vocabulary(last)
            if not len(usable.ids):
                break
            drafts.append(referee.propose(usable))
            sequence.append(drafts[-1].token)
        self._guesses = sequence[known : model.position]
        del sequence[known:]
        return drafts

    def _readable(self, tokens: Sequence[int]) -> list[int]:
        return [token if token < self._model.vocabulary else 0 for token in tokens]

    def _in_target_vocabulary(self, candidates: Candidates) -> Candidates:
        if self._model.vocabulary <= self._target_vocabulary:
            return candidates
        shared = candidates.ids < self._target_vocabulary
        return Candidates(candidates.ids[shared], candidates.logits[shared])
