"""The n-gram embedding's gate and convolution."""

from dataclasses import dataclass

from hipfire_cli.backends.abi import PLAIN_THREADS, divide_up, pack
from hipfire_cli.backends.base import Launch
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.ops.plan import Plan
from hipfire_cli.ops.state import Ring, StateLayout, save_to_ring


@dataclass(frozen=True)
class Ple:
    key_norm: Buffer
    query_norm: Buffer
    conv_norm: Buffer
    conv: Buffer  # [streams * width, taps]
    dilation: int
    eps: float

    def ring(self, layout: StateLayout) -> Ring:
        channels, taps = self.conv.shape
        return layout.ring((taps - 1) * self.dilation, channels)


def ple_into(plan: Plan, layer: Ple, ring: Ring, projected: Buffer, residual: Buffer) -> None:
    """Adds the n-gram rows. Each row of `projected` is a key for each stream, then the value."""
    rows, streams, width = residual.shape
    normed_rows = plan.scratch(rows, (streams * width,))
    normed = ring.continued(plan, normed_rows)
    arguments = pack(
        "Ple", normed=normed, normed_rows=normed_rows, projected=projected, key_norm=layer.key_norm,
        query_norm=layer.query_norm, conv_norm=layer.conv_norm, conv=layer.conv, residual=residual,
        width=width, streams=streams, taps=layer.conv.shape[1], dilation=layer.dilation, eps=layer.eps,
    )  # fmt: skip
    gate = Launch("ple", "ple_gate", (streams, plan.blocks(rows)), PLAIN_THREADS)
    convolve = Launch(
        "ple", "ple_convolve", (divide_up(streams * width, PLAIN_THREADS), plan.blocks(rows)), PLAIN_THREADS
    )
    plan.add("ple", arguments, gate, convolve, save_to_ring(plan, normed))
