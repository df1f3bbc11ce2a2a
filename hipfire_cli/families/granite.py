"""Granite, dense (`granite`) or with experts (`granitemoe`): a llama with four multipliers.

They scale the embedding, the attention scores, each addition to the residual, and the logits.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from hipfire_cli.backends.memory import Buffer
from hipfire_cli.families.llama import Llama
from hipfire_cli.families.loader import Loader
from hipfire_cli.families.network import Inputs
from hipfire_cli.families.sizes import ExpertSizes, Keys, Sizes
from hipfire_cli.ops.linear import norm
from hipfire_cli.ops.plan import Plan
from hipfire_cli.ops.residual import Residual


class GraniteSizes(Sizes):
    def read_score_scale(self, keys: Keys) -> float | None:
        return keys.scale("attention.scale")


class Granite(Llama):
    def __init__(self, load: Loader) -> None:
        keys = Keys(load.file)
        super().__init__(load, GraniteSizes(keys))
        self.embedding_scale = keys.scale("embedding_scale") or 1
        self._residual_scale = keys.scale("residual_scale") or 1
        # Granite divides its logits by this scale. In the final norm's weight, that costs no launch.
        weight = load.tensor("output_norm", (self.width,)).floats()
        self._final_norm = load.backend.upload(weight / np.float32(keys.scale("logit_scale") or 1))

    def _expert_sizes(self, keys: Keys) -> ExpertSizes | None:
        if not keys.values.integer("expert_count", 0):
            return None
        keys.neutral("expert_shared_feed_forward_length", (0,))
        return ExpertSizes(keys, shared=False, width_key="feed_forward_length")

    def record(
        self, plan: Plan, inputs: Inputs, residual: Residual, tap: Callable[[int], None], wanted: slice | None
    ) -> None:
        super().record(plan, inputs, replace(residual, gain=self._residual_scale), tap, wanted)

    def record_final(self, plan: Plan, residual: Residual) -> Buffer:
        return norm(plan, residual.values, self._final_norm, self.sizes.eps)
