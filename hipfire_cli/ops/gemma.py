"""The ops of Gemma's layers: a norm on each branch's way into the residual, and per-layer inputs."""

from hipfire_cli.backends.abi import PLAIN_THREADS, divide_up, pack
from hipfire_cli.backends.base import Launch
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.ops.plan import Plan


def add_normed(
    plan: Plan,
    residual: Buffer,
    addition: Buffer,
    weight: Buffer,
    eps: float,
    *,
    divided_by: float = 1,
    scale: float = 1,
    second: tuple[Buffer, list[Buffer]] | None = None,
) -> None:
    """residual = (residual + rms(addition) * weight) * scale. A `norm` that follows needs no launch.

    With a `second` addition and two weights, `addition` is first made the sum of both norms. The
    additions have been `divided_by` that much, for headroom.
    """
    rows, (other, inner) = len(residual), second or (None, [])
    arguments = pack(
        "AddNormed", addition=addition, second=other, inner_norm=inner, norm=weight, residual=residual,
        width=len(weight), rows=plan.count(rows), scale=scale, addition_eps=eps / divided_by**2, eps=eps,
    )  # fmt: skip
    plan.add("add_normed", arguments, Launch("gemma", "add_normed", (plan.blocks(rows),), PLAIN_THREADS))


def gate_layer_input(plan: Plan, gates: Buffer, inputs: Buffer, layer: int) -> Buffer:
    """gelu(gates) * inputs[:, layer]. The gates come divided by HEADROOM, and so does the result."""
    rows, layers, width = inputs.shape
    y = plan.activations(rows, width)
    arguments = pack(
        "LayerInput", gates=gates, inputs=inputs.flat()[layer * width :], y=y, stride=layers * width,
        width=width, rows=plan.count(rows),
    )  # fmt: skip
    grid = divide_up(width, PLAIN_THREADS), plan.blocks(rows)
    plan.add("layer_input", arguments, Launch("gemma", "layer_input", grid, PLAIN_THREADS))
    return y


def limit_logits(plan: Plan, logits: Buffer, cap: float, suppressed: Buffer | None) -> None:
    """In place: cap * tanh(logits / cap) unless `cap` is 0, and no chance for tokens that are flagged."""
    rows, vocabulary = logits.shape
    arguments = pack(
        "LimitLogits", logits=logits, suppressed=suppressed, vocabulary=vocabulary, rows=plan.count(rows),
        cap=cap, steepness=2 / (cap or 1),
    )  # fmt: skip
    grid = divide_up(vocabulary, PLAIN_THREADS), plan.blocks(rows)
    plan.add("limit_logits", arguments, Launch("gemma", "limit_logits", grid, PLAIN_THREADS))
