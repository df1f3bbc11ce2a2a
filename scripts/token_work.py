"""What Flash-Next with 4-bit experts asks of a GPU for each token, read from its recorded plans."""

from collections import Counter
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import gguf
import numpy as np
from benchmark_model import add_metadata, bytes_per_token, tensor_specs, write_hollow
from numpy.typing import DTypeLike, NDArray
from rdna_counts import CHUNK, EXPERTS, USED, launches_of

from hipfire_cli.backends.abi import Arguments
from hipfire_cli.backends.base import Launch, Step
from hipfire_cli.backends.dry_run import DryRun
from hipfire_cli.backends.memory import Buffer, Shape
from hipfire_cli.families.loader import Loader, Placement
from hipfire_cli.families.registry import load_networks
from hipfire_cli.ops.plan import Plan, Workspace
from hipfire_cli.runtime.lanes import ChunkRows
from hipfire_cli.runtime.runner import Output, Runner
from hipfire_cli.runtime.stage import Share
from hipfire_cli.weights.gguf_file import GgufModel, open_gguf

LAYERS = 48
CACHED_SHARE = 1 / 3  # of the experts, on a discrete card
# The activations that each prefill kernel reads or writes. One that it both reads and writes is named twice.
# Where two kernels divide a buffer's rows or columns between them, the first has all of it.
TOUCHED = {
    "copy": "source target",
    "expand": "source floats halves",
    "linear_prefill": "x y halves",
    "mixer_down_prefill": "residual.weighted partials",
    "mixer_activate_prefill": "partials low_rank inject",
    "mixer_up_prefill": "low_rank residual.weighted x",
    "experts_router_prefill": "router_x logits",
    "experts_route_prefill": "logits choices shares",
    "experts_group_prefill": "choices choices",
    "experts_cut_prefill": "",
    "experts_up_prefill": "x hidden hidden",
    "experts_down_prefill": "hidden results",
    "deltanet_scan_128": "inputs.half_rows attended",
    "deltanet_output_128": "attended y",
    "attention_store": "projected queries index_queries",
    "index_score": "index_queries scores",
    "index_select": "scores selected",
    "attend_sparse_256": "queries selected y",
    "attend_tiled_256": "",
    "ple_gate": "projected residual residual normed_rows",
    "ple_convolve": "normed_rows residual residual",
    "save_to_ring": "",
}


class TokenWork(NamedTuple):
    decode_launches: int
    cached_launches: int  # of a decode token whose experts are behind a cache
    decode_bytes: float  # of weights
    dense_bytes: int  # of weights, that a chunk reads
    expert_bytes: int  # of all the routed ones
    plain_weights: int  # that a prompt's token multiplies, outside the mixers and the routed experts
    prefill_launches: Counter[str]  # of a chunk, by kernel
    activation_bytes: float  # that a prompt's token moves
    float_bytes: float  # those of them that are float32


class Addresses(DryRun):
    """A card that holds nothing, but gives each buffer an address, since ops fuse by comparing those."""

    def __init__(self) -> None:
        self.kind = self.name = self.target = self.id = "hip"
        self.is_gpu, self.discrete, self.chunk_rows = True, True, CHUNK
        self.weight_bytes = self.pinned_bytes = 0
        self._addresses = count(1 << 40, 1 << 40)

    def allocate(self, shape: Shape, dtype: DTypeLike, *, zeroed: bool = False) -> Buffer:
        return Buffer(next(self._addresses), shape, np.dtype(dtype), None)

    def upload(self, array: NDArray[Any]) -> Buffer:
        return self.allocate(array.shape, array.dtype)


def describe(writer: gguf.GGUFWriter) -> None:
    add_metadata(writer, LAYERS, EXPERTS)
    for key in "tokens", "token_type":  # They take seconds to write.
        del writer.kv_data[0][f"tokenizer.ggml.{key}"]


def runner_on(backend: Addresses, file: GgufModel, placement: Placement) -> Runner:
    network, _ = load_networks(Loader(backend, file, placement), None)
    share = Share(Workspace(backend), range(LAYERS), network.layout, expert_cache=placement.cache)
    return Runner([share], network, CHUNK, ChunkRows())


def decode_plan(runner: Runner) -> Plan:
    return runner._recorded(1, Output.CANDIDATES).last.plan  # noqa: SLF001


def operand(arguments: Arguments, path: str) -> Any:
    name, _, rest = path.partition(".")
    return operand(arguments.operands[name], rest) if rest else arguments.operands.get(name)


def activations(step: Step, launch: Launch) -> Iterator[Buffer]:
    if launch.module == "join" and launch.arguments:
        return joined(launch.arguments)
    return filter(None, (operand(step.arguments, path) for path in TOUCHED[launch.kernel].split()))


def joined(arguments: Arguments) -> Iterator[Buffer]:
    values, into = operand(arguments, "into.values"), arguments.into
    yield values
    if arguments.count:
        yield from filter(None, (operand(arguments, path) for path in ("additions", "shares", "into.inject")))
    if arguments.count and not arguments.deferred:
        yield values
    if arguments.earlier:
        yield Buffer(arguments.earlier, (len(values), into.width), np.dtype(np.float16), None)
    if into.next_norm:
        yield operand(arguments, "into.weighted")


def plain_weights(step: Step) -> int:
    """A shared expert and a router are taken for plain products."""
    operands, matrices = step.arguments.operands, []
    if step.op == "linear":
        matrices = operand(step.arguments, "weights.part")
    elif step.op == "experts":
        matrices = operand(step.arguments, "router.part") + [
            operands[part][1] for part in ("gate", "up", "down")
        ]
    return sum(matrix.outputs * matrix.inputs for matrix in matrices)


def token_work() -> TokenWork:
    specs, backend = list(tensor_specs(LAYERS, EXPERTS, "q4")), Addresses()
    with TemporaryDirectory() as folder:
        write_hollow(path := Path(folder, "hollow.gguf"), "qwen4exp", describe, specs)
        file, placement = open_gguf(path), Placement(backend)
        resident = runner_on(backend, file, placement)
        cached = runner_on(backend, file, Placement(backend, 0, placement.layer_bytes, CACHED_SHARE))
        decode_launches = [len(launches_of(decode_plan(runner))) for runner in (resident, cached)]
        (prefill,) = resident.record_prefill()
    moved = [buffer for each in launches_of(prefill) for buffer in activations(*each)]
    return TokenWork(
        decode_launches=decode_launches[0],
        cached_launches=decode_launches[1],
        decode_bytes=bytes_per_token(specs, LAYERS, USED / EXPERTS),
        dense_bytes=int(bytes_per_token(specs, LAYERS, 0)),
        expert_bytes=sum(placement.layer_bytes),
        plain_weights=sum(map(plain_weights, prefill.steps)),
        prefill_launches=Counter(launch.kernel for _, launch in launches_of(prefill)),
        activation_bytes=sum(buffer.nbytes for buffer in moved) / CHUNK,
        float_bytes=sum(buffer.nbytes for buffer in moved if buffer.dtype == np.float32) / CHUNK,
    )
