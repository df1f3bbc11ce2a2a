"""What a device has room for: the context, which layers' experts, a cache for the others, and a chunk."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from hipfire_cli.backends.abi import DECODE_ROWS, divide_up
from hipfire_cli.backends.amd_memory import how_to_enlarge
from hipfire_cli.ops.disk_tier import LEAST_SPARE
from hipfire_cli.reporter import format_size

CONTEXT_STEP = 256  # a reduced context is a multiple of this
# The default context shrinks to this before any expert leaves the device.
USEFUL_CONTEXT = 32768
# A cache of this share of the experts seldom misses, so no more layers leave the device to enlarge it.
AMPLE_CACHE_SHARE = 2 / 3
LEAST_CACHE_SHARE = 0.02  # a smaller one holds less than a token chooses
# Reclaiming pinned pages stalls a GPU, so the cache pins more only if this much more stays free.
HOST_RESERVE_BYTES = 4 << 30
# A chunk reads each expert once: over the bus, or else from memory, which is hidden far sooner.
MOST_CHUNK_ROWS, MOST_RESIDENT_CHUNK_ROWS = 32768, 8192
CHUNK_SHARE = 1 / 4  # of the spare memory, which further sequences need too
_DISK_CONTEXTS = USEFUL_CONTEXT, 8192, 2048, CONTEXT_STEP


@dataclass(frozen=True)
class ArenaSize:
    """A GPU's scratch for a prefill of `rows` tokens. Other chunks' is in proportion, up to `most_rows`."""

    rows: int
    nbytes: int
    most_rows: int

    def bytes_for(self, rows: int) -> int:
        # A few buffers do not shrink with the rows.
        rows += DECODE_ROWS * (rows < self.rows)
        return divide_up(self.nbytes * divide_up(rows, DECODE_ROWS), divide_up(self.rows, DECODE_ROWS))


@dataclass(frozen=True)
class Needs:
    """The bytes that a model takes if all is on the device. `experts` may leave it, by layer.

    `scratch` is for a usual chunk, of `chunk_rows` tokens. It can grow if there is an `arena`.
    """

    weights: int
    caches: int
    scratch: int
    experts: tuple[int, ...] = ()
    token_bytes: int = 0
    chunk_rows: int = 0
    arena: ArenaSize | None = None
    layer_experts: int = 1  # how many there are in a layer


@dataclass(frozen=True)
class MemoryPlan:
    """A device's bytes. The first `device_layers` of the `expert_layers` keep their experts there.

    The others' are `host_experts`, of which `expert_cache` holds copies on the device. A prefill reads
    `own_chunk` tokens in the `scratch`, or up to `chunk` with the `borrowed` part of that cache.

    Or they are `disk_experts`, which stay in the file, and then `host_experts` is a cache of them too.
    """

    context: int
    weights: int
    caches: int
    scratch: int
    available: int
    device_layers: int
    expert_layers: int
    host_experts: int
    host_available: int
    expert_cache: int = 0
    refusal: str | None = None  # by how much it does not fit, and what would
    token_bytes: int = 0  # of weights, read for one token
    chunk: int = 0
    own_chunk: int = 0
    borrowed: int = 0
    disk_experts: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.caches + self.scratch + self.expert_cache

    @property
    def spare(self) -> int:
        """What further sequences may take."""
        return max(self.available - self.total, 0)

    @property
    def fits(self) -> bool:
        return self.total <= self.available and self.host_experts <= self.host_available

    @property
    def placement(self) -> str:
        """Where the experts lie, as part of a cost table's key."""
        if not self.host_experts:
            return "device"
        if self.disk_experts:
            return f"disk-cache-{round(10 * self.cached_share)}-ram-{round(10 * self.ram_share)}"
        # In tenths, so that a little more or less free memory finds the same table.
        cache = f"-cache-{round(10 * self.cached_share)}" if self.expert_cache else ""
        return f"device-{self.device_layers}-layers{cache}"

    @property
    def cached_share(self) -> float:
        return self.expert_cache / self.moved_experts if self.host_experts else 0

    @property
    def moved_experts(self) -> int:
        """The bytes of the layers that do not keep their experts on the device."""
        return self.disk_experts or self.host_experts

    @property
    def ram_share(self) -> float:
        return min(self.host_experts / self.moved_experts, 1) if self.host_experts else 0


@dataclass(frozen=True)
class Planner:
    """Plans a device. `needs` gives what a context takes, and `cache` is any size that was asked for.

    A `unified` device reads host memory as fast as its own, so it has no cache. If it is `ram_backed`, its
    own memory also comes out of the host's. One that `reads_disk` can have a disk tier. `ram` is any limit
    on the experts in host memory.
    """

    needs: Callable[[int], Needs]
    device: str
    available: int
    host_available: int
    cache: int | None = None
    unified: bool = False
    ram_backed: bool = False
    reads_disk: bool = False
    most_cache: int | None = None  # for experts on disk
    ram: int | None = None

    def plan(self, context: int, *, reducible: bool, device_layers: int | None) -> MemoryPlan:
        """The plan to load with, or the nearest one with a `refusal`."""
        fitting = self._fitting(context, reducible, device_layers)
        if self.reads_disk and (not fitting or self._asks_for_disk(fitting, context)):
            fitting = self._on_disk(context, reducible, device_layers) or fitting
        if fitting:
            return self._with_chunk(fitting)
        unsized = replace(self, cache=None)
        sized = self.cache and unsized.plan(context, reducible=reducible, device_layers=device_layers)
        if sized and not sized.refusal:
            remedy = f"--expert-cache {sized.expert_cache >> 20} would fit"
        elif shorter := self._best(context, True, device_layers):
            remedy = f"-c {shorter.context} would fit"
        else:
            remedy = None
        asked = min(context, CONTEXT_STEP) if reducible else context
        nearest = self._nearest(asked, 0 if self.cache and device_layers is None else device_layers)
        return replace(nearest, refusal=self._refusal(nearest, remedy))

    def _asks_for_disk(self, plan: MemoryPlan, context: int) -> bool:
        """Whether the plan keeps to a limit on the RAM only at the cost of the context, or of the cache."""
        if self.ram is None or sum(self.needs(plan.context).experts) <= self.ram:
            return False
        return bool(self.cache) or plan.context < min(context, USEFUL_CONTEXT)

    def _on_disk(self, context: int, reducible: bool, device_layers: int | None) -> MemoryPlan | None:
        """The plan that leaves experts in the file, and gives the memory that is left to caches of them."""
        lengths = {min(context, each) for each in _DISK_CONTEXTS} if reducible else {context}
        for length in sorted(lengths, reverse=True):
            needs, kept = self.needs(length), device_layers or 0
            if self.cache == 0 and device_layers is None and not self.unified:
                kept = self._nearest(length, None).device_layers
            if not (moved := needs.experts[kept:]):
                return None
            plan = replace(self._layout(length, kept), scratch=needs.scratch + max(moved), expert_cache=0)
            host = self.host_available - plan.total * self.ram_backed
            least = LEAST_SPARE * max(moved) // needs.layer_experts
            cache = plan.available - plan.total if self.cache is None else self.cache
            if self.ram_backed and self.cache is None:
                cache = min(cache, host - HOST_RESERVE_BYTES - max(moved))
            host -= (cache := max(min(cache, sum(moved), self.most_cache or cache), 0)) * self.ram_backed
            ram = host - HOST_RESERVE_BYTES if self.ram is None else min(self.ram, host)
            plan = replace(
                plan, expert_cache=cache, disk_experts=sum(moved), host_available=max(host, 0),
                host_experts=max(min(ram, sum(moved)), least),
            )  # fmt: skip
            if plan.fits:
                return plan
        return None

    def _with_chunk(self, plan: MemoryPlan) -> MemoryPlan:
        """The plan with a longer chunk, in memory that is left over or that the cache can lend."""
        needs = self.needs(plan.context)
        if not (arena := needs.arena) or not needs.experts:
            return plan
        streams = plan.disk_experts or (plan.host_experts and not self.unified)
        most = min(MOST_CHUNK_ROWS if streams else MOST_RESIDENT_CHUNK_ROWS, arena.most_rows, plan.context)

        def longest(room: float) -> int:
            fitting = (
                rows
                for rows in (most, *range(most - most % arena.rows, 0, -arena.rows))
                if arena.bytes_for(rows) <= room
            )
            return next(fitting, 0)

        spare = min(plan.spare, plan.host_available - plan.host_experts) if self.ram_backed else plan.spare
        slots = int(plan.cached_share * needs.layer_experts) * (plan.moved_experts // needs.layer_experts)
        own = max(longest(arena.nbytes + CHUNK_SHARE * spare), arena.rows)
        chunk, more = max(longest(slots), own), arena.bytes_for(own) - arena.nbytes
        borrowed = arena.bytes_for(chunk) if chunk > own else 0
        return replace(plan, scratch=plan.scratch + more, chunk=chunk, own_chunk=own, borrowed=borrowed)

    def _fitting(self, context: int, reducible: bool, device_layers: int | None) -> MemoryPlan | None:
        if device_layers is not None or self.unified or self.cache == 0:
            return self._best(context, reducible, device_layers)
        if self.cache:  # for as many layers as the host has room for
            plans = (
                self._best(context, reducible, count)
                for count in range(len(self.needs(context).experts) or 1)
            )
            return next(filter(None, plans), None)
        plan = self._best(context, reducible, None)
        return self._with_cache(plan) if plan and plan.host_experts else plan

    def _with_cache(self, plan: MemoryPlan) -> MemoryPlan:
        """Turns whole layers on the device into a cache, as far as the host has room for them."""
        best = plan
        for count in range(plan.device_layers, -1, -1):
            moved = self._layout(plan.context, count)
            if count < plan.device_layers and moved.host_experts > self.host_available - HOST_RESERVE_BYTES:
                break
            if moved.fits:
                best = replace(moved, expert_cache=min(moved.available - moved.total, moved.host_experts))
            if best.cached_share >= AMPLE_CACHE_SHARE:
                break
        return best if best.cached_share >= LEAST_CACHE_SHARE else plan

    def _best(self, context: int, reducible: bool, device_layers: int | None) -> MemoryPlan | None:
        if (whole := self._layout(context, device_layers)).fits:
            return whole
        for least in (USEFUL_CONTEXT, CONTEXT_STEP) if reducible else (context,):
            if (plan := self._nearest(min(least, context), device_layers)).fits:
                return self._longest(plan, context)
        return None

    def _nearest(self, context: int, device_layers: int | None) -> MemoryPlan:
        """The plan with as many layers on the device as it has room for, or else with the least on it."""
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
        # Prefill may copy all of one layer's experts to the device.
        scratch = needs.scratch + (0 if self.unified else max(needs.experts[kept:], default=0))
        plan = MemoryPlan(
            context, needs.weights - on_host, needs.caches, scratch, self.available, kept, layers, on_host,
            self.host_available, expert_cache=0 if self.unified else min(self.cache or 0, on_host),
            token_bytes=needs.token_bytes, chunk=needs.chunk_rows, own_chunk=needs.chunk_rows,
        )  # fmt: skip
        host = max(self.host_available - plan.total * self.ram_backed, 0)
        return replace(plan, host_available=host if self.ram is None else min(host, self.ram))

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
        if self.unified and not remedy:
            is_capped = plan.total > plan.available or not self.ram_backed
            remedy = f"Use a smaller file, or {how_to_enlarge()}" if is_capped else None
        return f"{problem}. {remedy or 'Use a file that is smaller by that much, or another device'}"
