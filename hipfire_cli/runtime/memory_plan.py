"""How long a context a device has room for, and which layers' experts must stay in host memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from hipfire_cli.reporter import format_size

CONTEXT_STEP = 256  # a reduced context is a multiple of this
# The default context shrinks to this before any expert leaves the device.
USEFUL_CONTEXT = 32768


@dataclass(frozen=True)
class Needs:
    """In bytes, with every weight on the device. `experts` are the weights that may leave, by layer."""

    weights: int
    caches: int
    scratch: int
    experts: tuple[int, ...] = ()
    token_bytes: int = 0


@dataclass(frozen=True)
class MemoryPlan:
    """In bytes. The first `device_layers` of the `expert_layers` keep their experts on the device."""

    context: int
    weights: int
    caches: int
    scratch: int
    available: int
    device_layers: int
    expert_layers: int
    host_experts: int
    host_available: int
    refusal: str | None = None  # by how much it does not fit, and what would
    token_bytes: int = 0  # of weights, read for one token

    @property
    def total(self) -> int:
        return self.weights + self.caches + self.scratch

    @property
    def fits(self) -> bool:
        return self.total <= self.available and self.host_experts <= self.host_available

    @property
    def placement(self) -> str:
        """Part of a cost table's key."""
        return f"device-{self.device_layers}-layers" if self.host_experts else "device"


def landing_bytes(experts: tuple[int, ...], device_layers: int) -> int:
    """Prefill copies one layer's experts at a time to the device."""
    return max(experts[device_layers:], default=0)


@dataclass(frozen=True)
class Planner:
    """`needs` gives what a context takes, and should be cached."""

    needs: Callable[[int], Needs]
    device: str
    available: int
    host_available: int

    def plan(self, context: int, *, reducible: bool, device_layers: int | None) -> MemoryPlan:
        """The plan to load with, or the nearest one with a `refusal`."""
        if fitting := self._best(context, reducible, device_layers):
            return fitting
        if device_layers is not None and (freely := self._best(context, reducible, None)):
            remedy = f"HIPFIRE_QWEN4_EXPERT_VRAM_LAYERS={freely.device_layers} would fit"
        elif shorter := self._best(context, True, device_layers):
            remedy = f"-c {shorter.context} would fit"
        else:
            remedy = None
        asked = min(context, CONTEXT_STEP) if reducible else context
        nearest = self._nearest(asked, device_layers)
        return replace(nearest, refusal=self._refusal(nearest, remedy))

    def _best(self, context: int, reducible: bool, device_layers: int | None) -> MemoryPlan | None:
        if (whole := self._layout(context, device_layers)).fits:
            return whole
        for least in (USEFUL_CONTEXT, CONTEXT_STEP) if reducible else (context,):
            if (plan := self._nearest(min(least, context), device_layers)).fits:
                return self._longest(plan, context)
        return None

    def _nearest(self, context: int, device_layers: int | None) -> MemoryPlan:
        """With as many layers on the device as it has room for, or else with the least on it."""
        counts = (
            [device_layers] if device_layers is not None else range(len(self.needs(context).experts), -1, -1)
        )
        plans = [self._layout(context, count) for count in counts]
        roomy = (plan for plan in plans if plan.total <= plan.available)
        return next(roomy, min(plans, key=lambda plan: plan.total))

    def _longest(self, fitting: MemoryPlan, most: int) -> MemoryPlan:
        """Gives the memory that is left to the context. Needs grow almost in a straight line with it."""
        longest = self._layout(most, fitting.device_layers)
        if longest.fits:
            return longest
        share = (self.available - fitting.total) / (longest.total - fitting.total)
        context = fitting.context + int(share * (most - fitting.context)) // CONTEXT_STEP * CONTEXT_STEP
        while not (plan := self._layout(context, fitting.device_layers)).fits:
            context -= CONTEXT_STEP
        return plan

    def _layout(self, context: int, device_layers: int | None) -> MemoryPlan:
        needs = self.needs(context)
        layers = len(needs.experts)
        kept = layers if device_layers is None else min(device_layers, layers)
        on_host = sum(needs.experts[kept:])
        scratch = needs.scratch + landing_bytes(needs.experts, kept)
        return MemoryPlan(
            context, needs.weights - on_host, needs.caches, scratch, self.available,
            kept, layers, on_host, self.host_available, token_bytes=needs.token_bytes,
        )  # fmt: skip

    def _refusal(self, plan: MemoryPlan, remedy: str | None) -> str:
        if plan.total > plan.available:
            problem = (
                f"with a context of {plan.context} tokens the model needs {format_size(plan.total)} "
                f"({format_size(plan.weights)} of weights), "
                f"{format_size(plan.total - plan.available)} too much: "
                f"{self.device} has {format_size(plan.available)} available"
            )
        else:
            problem = (
                f"the experts that {self.device} has no room for need {format_size(plan.host_experts)}, "
                f"{format_size(plan.host_experts - plan.host_available)} too much: "
                f"the host has {format_size(plan.host_available)} available"
            )
        return f"{problem}. {remedy or 'Use a file that is smaller by that much, or another device'}"
