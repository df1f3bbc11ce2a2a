"""One pass of 1 to 8 rows, as far as each row's penalised candidates."""

from collections.abc import Iterable

from hipfire_cli.architectures.model import Model
from hipfire_cli.sampling.candidates import Candidates
from hipfire_cli.sampling.penalties import Penalties, host_candidates


def score_rows(
    model: Model, tokens: list[int], drafts: list[int], penalties: Penalties, *, prepass: bool
) -> Iterable[Candidates]:
    """Feeds the tokens that the model has not committed, then the drafts. Both paths give the same bits."""
    position = model.position
    ids = tokens[position:] + drafts
    history = tokens[max(position - penalties.window, 0) : position] if penalties.active else []
    if prepass:
        return model.candidates(ids, penalties, history)
    return host_candidates(model.logits(ids), ids, penalties, history)
