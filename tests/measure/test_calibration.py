import itertools
from types import SimpleNamespace

import pytest

from hipfire_cli.measure.calibration import calibrate
from hipfire_cli.measure.synthetic import distinct_tokens
from hipfire_cli.sampling.sampler import Sampler
from hipfire_cli.settings import Settings
from hipfire_cli.speculation.costs import CostTable
from hipfire_cli.speculation.drafters import HeadDrafter
from hipfire_cli.speculation.speculator import Speculator
from tests.support.fake_model import FakeHead, FakeModel


@pytest.mark.parametrize("draft_ms", [0.0, 1.25])
def test_calibration_recovers_the_times_of_a_simulated_device(draft_ms):
    model, saved = FakeModel(ms=(30.5, 6.9), context=500), []
    drafter = HeadDrafter(FakeHead(model, step_ms=draft_ms)) if draft_ms else None
    runtime = SimpleNamespace(
        model=model,
        speculator=Speculator(model, drafter, CostTable.generic(0), Settings(), model.clock),
        cost_file=SimpleNamespace(save=saved.append),
        request=lambda *_: SimpleNamespace(sampler=Sampler(0.8)),
        claim=lambda: None,
    )
    table = calibrate(SimpleNamespace(_runtime=runtime))
    assert table.rows_ms == pytest.approx([30.5 + 6.9 * extra for extra in range(8)])
    assert table.draft_ms == pytest.approx(draft_ms)
    assert saved == [table] and runtime.speculator.table is table


def test_synthetic_tokens_do_not_repeat_until_all_have_come():
    assert sorted(itertools.islice(distinct_tokens(50, seed=0), 50)) == list(range(50))
