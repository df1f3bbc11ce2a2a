import numpy as np


def test_scratch_is_shared_only_once_its_scope_has_ended(rig):
    plan = rig.plan(3)
    kept = plan.scratch(3, (64,))
    with plan.scope():
        inner = {plan.scratch(3, (64,)).address for _ in range(2)}
    assert len(inner | {kept.address}) == 3
    assert plan.scratch(3, (64,)).address in inner
    assert rig.plan(9).scratch(9, (64,)).address == kept.address, "plans share the pool"


def test_padding_stays_zero_because_no_other_shape_gets_the_buffer(rig):
    plan = rig.plan(1)
    with plan.scope():
        padded = plan.scratch(1, (3,), pad_to=4)
    assert padded.shape == (1, 4) and not np.any(rig.backend.download(padded))
    assert plan.scratch(1, (4,)).address != padded.address
