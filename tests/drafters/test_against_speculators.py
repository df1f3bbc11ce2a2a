"""Draft logits against speculators' modules, on the same weights and taps. Miswiring only lowers acceptance,
so nothing else would show it.
"""

import random

import numpy as np
import pytest

from hipfire_cli.decoding.verification import Verifier
from hipfire_cli.runtime.feed import Span
from hipfire_cli.sampling import Sampler
from tests.support import random_drafters
from tests.support.accuracy import TINY, golden_ids
from tests.support.random_drafters import write_drafter
from tests.support.random_models import write_llama, write_qwen35

IDS = [token % 512 for token in golden_ids().tolist()]
DEPTH = 4
# Of the RMS error over a row's candidates, as a share of the spread of its logits. Q8_0 weights and the CPU's
# 8-bit activations give up to 0.05, or 0.11 through DFlash 2's products. The planted mistakes give over 0.4.
LIMIT = 0.2

DRAFTED = sorted(random.Random(0).sample(range(512), 200))
SLIDING = {"use_sliding_window": True, "sliding_window": 9}
MIXED = SLIDING | {"layer_types": ["sliding_attention", "full_attention"]}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "original_max_position_embeddings": 64,
}
LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
CASES = {
    "eagle3": ("llama", "eagle3", {}),
    "eagle3 as trained": ("flash-next", "eagle3", {"norm_before_residual": True, "drafted": DRAFTED}),
    "eagle3 with a window": (
        "qwen35",
        "eagle3",
        {
            "norm_before_fc": True,
            "norm_output": True,
            "layer_config": SLIDING | {"layer_types": ["sliding_attention"]},
        },
    ),
    "eagle3 of two Qwen3 layers": (
        "llama",
        "eagle3",
        {"fc_norm": True, "layers": 2, "layer_config": MIXED | {"model_type": "qwen3"}},
    ),
    "dflash": ("llama", "dflash", {"block_size": 16, "layer_config": {"rope_parameters": LLAMA3_ROPE}}),
    "dflash with a causal window": ("qwen35", "dflash", {"layer_config": MIXED, "drafted": DRAFTED}),
    "dflash2": ("flash-next", "dflash2", {"layer_config": MIXED}),
    "dflash with YaRN": ("llama", "dflash", {"layer_config": {"rope_parameters": YARN}}),
    "dspark": ("flash-next", "dspark", {"drafted": DRAFTED}),
    "dspark after the anchor": (
        "llama",
        "dspark",
        {"sample_from_anchor": False, "confidence_head_with_markov": False},
    ),
}


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("targets")
    llama, qwen35 = (
        write_llama(folder / "llama.gguf", layers=3),
        write_qwen35(folder / "qwen35.gguf", head=None),
    )
    return {"llama": llama, "qwen35": qwen35, "flash-next": TINY}


class Watching(Verifier):
    def begin(self, position):
        super().begin(position)
        self.seen = []

    def draft(self, candidates):
        self.seen.append(candidates)
        return super().draft(candidates)


def windows(engine, layers):
    """Each window's taps, tokens, drafts and candidates. Some drafts are kept, and the rest rejected."""
    runner, drafter, sequence = (
        engine.loaded.runner,
        engine.loaded.speculator.drafter,
        engine.scheduler.claim(),
    )
    watching = Watching(Sampler(1.0, 8), random.Random(3).random)
    sequence.rewind(0)
    from hipfire_cli.training.states import prefill_states

    taps = [prefill_states(runner, Span(sequence, IDS[:21]), layers)[:, :-1]]
    sequence.tokens.append(IDS[21])
    drafter.observe(sequence)
    for kept in 0, DEPTH, 2, 0:
        watching.begin(len(sequence.tokens))
        drafts = list(drafter.propose(sequence, DEPTH, watching))
        yield np.concatenate(taps), list(sequence.tokens), drafts, watching.seen
        start = sequence.position
        runner.logits(Span(sequence, [sequence.tokens[-1], *(draft.token for draft in drafts)]))
        sequence.commit(kept + 1)
        sequence.tokens.append(IDS[start])
        rings = [runner.backend.download(runner.tapped(sequence, layer, start).rows) for layer in layers]
        taps.append(np.stack(rings, 1).mean(2)[np.arange(start, sequence.position) % len(rings[0])])


def worst_error(engine, folder, target):
    from tests.support.speculators_reference import Reference

    reference, errors = Reference(folder, target), []
    for taps, ids, drafts, seen in windows(engine, reference.model.target_layer_ids):
        logits, confidences = reference.rows(taps, ids, [draft.token for draft in drafts])
        assert len(drafts) == DEPTH
        for row, candidates in zip(logits, seen, strict=True):
            errors.append(np.sqrt(np.mean((row[candidates.ids] - candidates.logits) ** 2)) / np.nanstd(row))
            if not hasattr(reference.model, "candidate_selector"):  # which chooses by other logits
                errors.append((np.nanmax(row) - row[candidates.ids].max()) / np.nanstd(row))
        if confidences is not None:
            errors.append(np.abs(confidences - [draft.confidence for draft in drafts]).max())
    return np.max(errors)


@pytest.mark.parametrize("case", CASES)
def test_drafts_match(open_engine, device, targets, tmp_path, case):
    family, kind, settings = CASES[case]
    folder = write_drafter(tmp_path, targets[family], kind, **settings)
    assert worst_error(open_engine(targets[family], device, folder), folder, targets[family]) < LIMIT


@pytest.mark.parametrize(
    ("case", "mistake"),
    [
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [2, 1, 0]}),
        ("eagle3", {"norm_before_residual": True}),
        ("eagle3", {"rope_is_neox_style": False}),
        ("eagle3 with a window", {"norm_output": False}),
        ("eagle3 with a window", {"swa_window_size": 10}),
        ("dflash", {"sample_from_anchor": True}),
        ("dflash", {"is_causal": True}),
        ("dflash with a causal window", {"sliding_window_non_causal": True}),
        ("dflash2", {"swa_window_size": 8}),
        ("dspark", {"mask_token_id": 300}),
    ],
    ids=str,
)
def test_a_planted_mistake_exceeds_the_limit(open_engine, targets, tmp_path, case, mistake):
    family, kind, settings = CASES[case]
    true = write_drafter(tmp_path / "true", targets[family], kind, **settings)
    config, weights = random_drafters.read(true)
    wrong = random_drafters.save(tmp_path / "wrong", config | mistake, weights)
    assert worst_error(open_engine(targets[family], draft=wrong), true, targets[family]) > LIMIT
