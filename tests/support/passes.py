"""Ways to load a model and feed it one sequence."""

import numpy as np

from hipfire_cli.drafters.drafter import Draft
from hipfire_cli.drafters.head import HeadDrafter
from hipfire_cli.loading.blueprint import Blueprint
from hipfire_cli.runtime.feed import Span
from hipfire_cli.sampling import Penalties
from hipfire_cli.settings import LoadConfig
from hipfire_cli.weights.gguf_file import open_gguf

CONFIG = ("draft_vocabulary", "state_quant", "cache_type_k", "cache_type_v")


class Reader:
    """A runner, its MTP drafter if any, and one sequence that every call works on."""

    def __init__(self, runner, mtp, sequence):
        self.runner, self.mtp, self.sequence = runner, mtp, sequence

    @classmethod
    def of(cls, engine):
        return cls(engine.loaded.runner, engine.loaded.speculator.drafter, engine.loaded.pool.latest)

    @property
    def position(self):
        return self.sequence.position

    def span(self, ids, *more):
        return Span(self.sequence, list(map(int, ids)), *more)

    def reset(self):
        self.sequence.rewind(0)

    def prefill(self, ids):
        self.runner.prefill(self.span(ids))

    def logits(self, ids):
        return self.runner.logits(self.span(ids))

    def commit(self, rows):
        self.sequence.commit(rows)

    def follow_with(self, token):
        """The head's last row needs the token that the trunk reads next."""
        self.sequence.tokens[self.position :] = [int(token)]
        return self.sequence

    def head_logits(self, next_token, *, prefill=False):
        span = self.mtp.backlog(self.follow_with(next_token))
        if prefill:
            return self.mtp.head.prefill_logits(span)
        logits = self.mtp.head.logits(span)
        span.sequence.commit(len(span.ids))
        return logits

    def head_candidates(self, next_token, drafts=()):
        """What the head predicts after `next_token`, and then after each of these drafts."""
        sampler = ScriptedDrafts([*drafts, 0])
        list(self.mtp.propose(self.follow_with(next_token), len(drafts) + 1, sampler))
        return sampler.seen


class ScriptedDrafts:
    penalties = Penalties()

    def __init__(self, tokens):
        self.tokens, self.seen = map(int, tokens), []

    def draft(self, candidates):
        self.seen.append(candidates)
        return Draft(next(self.tokens), {})


def load(backend, path, sidecar=None, progress=lambda *_: None, chained=False, **options):
    head_file = open_gguf(sidecar) if sidecar else None
    fields = {"draft_vocabulary": 0} | {name: options.pop(name) for name in CONFIG if name in options}
    blueprint = Blueprint(
        backend, open_gguf(path), LoadConfig(**fields), head_file=head_file, **{"context": 1024} | options
    )
    runner, head = blueprint.load(progress)
    reader = Reader(runner, head and HeadDrafter(head, runner, chained=chained), runner.new_sequence())
    reader.plan = blueprint.plan
    return reader


def score(model, ids, rows=None):
    """The trunk's logits and the head's, `rows` at a time or by prefill."""
    model.reset()
    trunk, head = [], []
    step = rows or model.runner.result_rows
    for start in range(0, len(ids), step):
        chunk = ids[start : start + step]
        if rows:
            trunk.append(model.logits(chunk))
            model.commit(len(chunk))
        else:
            trunk.append(model.runner.prefill_logits(model.span(chunk)))
        if model.mtp:
            head.append(model.head_logits([*ids, 0][model.position], prefill=not rows))
    return np.concatenate(trunk), np.concatenate(head)[:-1] if head else None


def prefill(loop, prompt):
    loop.begin(prompt)
    while loop.unread:
        loop.read()


def decode(loop, limit):
    """The windows of a loop that runs alone, for `limit` tokens in all."""
    end = len(loop.sequence.tokens) + limit
    while room := end - len(loop.sequence.tokens):
        proposal = loop.propose(room)
        yield loop.settle(proposal, *loop.runner.candidates(proposal.span))
