import itertools
from types import SimpleNamespace

import pytest

from hipfire_cli.decoding.costs import CostTable
from hipfire_cli.decoding.speculator import Speculator
from hipfire_cli.measure.calibration import calibrate
from hipfire_cli.measure.workloads import distinct_tokens
from hipfire_cli.sampling import Sampler
from hipfire_cli.settings import Settings
from tests.support.fake_runner import FakeRunner, fake_mtp


@pytest.mark.parametrize("draft_ms", [0.0, 1.25])
def test_calibration_recovers_the_times_of_a_simulated_device(draft_ms):
    model, saved = FakeRunner(ms=(30.5, 6.9), context=500), []
    drafter = fake_mtp(model, step_ms=draft_ms) if draft_ms else None
    loaded = SimpleNamespace(
        runner=model,
        speculator=Speculator(model, drafter, CostTable.generic(0), Settings(), model.clock),
        cost_file=SimpleNamespace(save=saved.append),
    )
    engine = SimpleNamespace(
        loaded=loaded,
        request=lambda *_: SimpleNamespace(sampler=Sampler(0.8)),
        scheduler=SimpleNamespace(claim=model.new_sequence),
    )
    table = calibrate(engine)
    assert table.rows_ms == pytest.approx([30.5 + 6.9 * extra for extra in range(16)])
    assert table.draft_ms == pytest.approx(draft_ms)
    assert saved == [table] and loaded.speculator.table is table


def test_synthetic_tokens_do_not_repeat_until_all_have_come():
    assert sorted(itertools.islice(distinct_tokens(50, seed=0), 50)) == list(range(50))
