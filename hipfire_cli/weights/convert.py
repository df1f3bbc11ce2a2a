"""Convert a checkpoint from safetensors to a Q8_0 GGUF that llama.cpp also runs, and its tower to another."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hipfire_cli.errors import ModelError
from hipfire_cli.reporter import SILENT, Reporter
from hipfire_cli.system.files import replacing, require_space, unfinished
from hipfire_cli.weights import hf_checkpoint
from hipfire_cli.weights.checksum import matches_checksum, record_checksum
from hipfire_cli.weights.gguf_file import GgufModel, open_gguf
from hipfire_cli.weights.gguf_header import DEFAULT_ALIGNMENT
from hipfire_cli.weights.hf_bert import bert_mappings, bert_metadata
from hipfire_cli.weights.hf_pooling import POOLING_TYPES, decoder_additions, read_pooling
from hipfire_cli.weights.hf_tower import tower_contents
from hipfire_cli.weights.tensor import F16, F32, Q8_0, TensorType

if TYPE_CHECKING:
    from gguf import GGUFWriter

# Raise this when the output changes, and older conversions are made again.
FORMAT_VERSION = 1
FORMAT_VERSION_KEY = "hipfire.conversion_version"
TOWER_PREFIX = "mmproj-"
_HAS_TOWER_KEY = "hipfire.has_tower"

_WEIGHTS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class _OutputTensor:
    """A tensor to write."""

    mapping: hf_checkpoint.TensorMapping
    source_shape: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        if self.mapping.rows:
            return len(self.mapping.rows), self.source_shape[1]
        if self.mapping.half is not None:
            experts, rows, width = self.source_shape
            return experts, rows // 2, width
        if self.mapping.frame is not None:
            rows, channels, _, height, width = self.source_shape
            return rows, channels, height, width
        is_convolution = self.mapping.unquantised and len(self.source_shape) == 3
        return self.source_shape[::2] if is_convolution else self.source_shape  # whose middle axis is 1

    @property
    def type(self) -> TensorType:
        if self.mapping.unquantised or len(self.shape) < 2:
            return F32
        return F16 if self.shape[-1] % Q8_0.block_weights else Q8_0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.type.row_bytes(self.shape[-1])

    @property
    def entry(self) -> tuple[str, TensorType, tuple[int, ...]]:
        return self.mapping.name, self.type, self.shape


@dataclass(frozen=True)
class _Output:
    """A file to write."""

    architecture: str
    metadata: dict[str, Any]
    tensors: list[_OutputTensor]

    def opened(self, path: Path) -> AbstractContextManager["GGUFWriter"]:
        return new_gguf(path, self.architecture, self.metadata, (tensor.entry for tensor in self.tensors))


def converted_path(home: Path, repository: str) -> Path:
    return home / "models" / f"{repository}-Q8_0.gguf"


def tower_path(conversion: Path) -> Path:
    return conversion.with_name(TOWER_PREFIX + conversion.name)


def conversion_files(target: Path) -> list[Path]:
    """The conversion and its tower, then what an interrupted one may have left."""
    tower = tower_path(target)
    return [target, tower, target.with_suffix(".partial"), *unfinished(target), *unfinished(tower)]


def has_own_tower(conversion: GgufModel) -> bool:
    """Whether a tower was written with it."""
    return conversion.metadata.flag(_HAS_TOWER_KEY, False)


def may_lack_tower(conversion: Path) -> bool:
    """Whether its tower is gone or damaged, or may have been left out, as earlier releases did Qwen3.5's."""
    model = open_gguf(conversion)
    expected = model.metadata.flag(_HAS_TOWER_KEY, model.architecture == "qwen35")
    return expected and not is_converted(tower_path(conversion))


def is_converted(path: Path, *, remember: bool = False) -> bool:
    """Whether `path` is an undamaged conversion in the current format. `remember` is `matches_checksum`'s."""
    try:
        is_current = open_gguf(path).metadata.integer(FORMAT_VERSION_KEY) == FORMAT_VERSION
        return is_current and matches_checksum(path, remember=remember)
    except ModelError:
        return False


def convert(folder: Path, target: Path, name: str, reporter: Reporter = SILENT) -> None:
    """Convert the checkpoint in `folder`.

    `target` appears whole or not at all, and after any tower. One of the two that is sound stays as it is.
    A second process waits for the first and reuses its work.
    """
    from filelock import FileLock

    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with _explained(folder), FileLock(target.with_suffix(".lock")):
            if is_converted(target) and not may_lack_tower(target):
                return
            for leftover in conversion_files(target)[2:]:
                leftover.unlink(missing_ok=True)
            _write_missing(folder, target, name, reporter)
    except OSError as error:
        raise ModelError(
            f"cannot write {target}: {error.strerror or error}. HIPFIRE_HOME chooses another folder"
        ) from error


def write_headers(
    folder: Path, shapes: Mapping[str, tuple[int, ...]], target: Path, name: str
) -> dict[Path, int]:
    """Write only the headers of a conversion, from its sources' shapes. Returns each file's whole size."""
    whole_sizes = {}
    with _explained(folder):
        for path, output in _outputs(folder, shapes, target, name).items():
            with output.opened(path):
                pass
            sizes = path.stat().st_size, *(tensor.nbytes for tensor in output.tensors)
            whole_sizes[path] = sum(size + -size % DEFAULT_ALIGNMENT for size in sizes)
    return whole_sizes


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except KeyError as key:
        raise ModelError(f"cannot convert {folder}: it lacks {key}") from key
    except (ArithmeticError, IndexError, SafetensorError, TypeError, ValueError) as error:
        raise ModelError(f"cannot convert {folder}: {error}") from error


def _outputs(
    folder: Path, shapes: Mapping[str, tuple[int, ...]], target: Path, name: str
) -> dict[Path, _Output]:
    """A conversion's files, in the order in which they are written."""
    import gguf

    def tensors(mappings: Iterable[hf_checkpoint.TensorMapping]) -> list[_OutputTensor]:
        return [_OutputTensor(each, shapes[each.source]) for each in mappings]

    config = hf_checkpoint.read_config(folder / "config.json", name)
    architecture, outputs = hf_checkpoint.architecture_of(config), {}
    general = {
        "general.name": name,
        "general.file_type": int(gguf.LlamaFileType.MOSTLY_Q8_0),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        FORMAT_VERSION_KEY: FORMAT_VERSION,
    }
    metadata, mappings = _text_model(folder, config, shapes, name)
    metadata |= general
    if tower := tower_contents(folder, shapes, config["hidden_size"]):
        keys = {"general.type": "mmproj"} | general | tower[0]
        outputs[tower_path(target)] = _Output("clip", keys, tensors(tower[1]))
    if tower or architecture == "qwen35":
        metadata[_HAS_TOWER_KEY] = bool(tower)
    text = _Output(architecture, metadata, tensors(mappings))
    return outputs | {target: text}


def _text_model(
    folder: Path, config: dict[str, Any], shapes: Mapping[str, tuple[int, ...]], name: str
) -> tuple[dict[str, Any], list[hf_checkpoint.TensorMapping]]:
    """The metadata and the tensors of the model without its tower."""
    architecture, pooling = hf_checkpoint.architecture_of(config), read_pooling(folder, config, name)
    declared = {} if pooling == "none" else {f"{architecture}.pooling_type": POOLING_TYPES.index(pooling)}
    if architecture == "bert":
        return bert_metadata(folder, config) | declared, list(
            bert_mappings(config, shapes, ranks=pooling == "rank")
        )
    metadata = hf_checkpoint.model_metadata(config, has_head=hf_checkpoint.HEAD_PROJECTION in shapes)
    metadata |= hf_checkpoint.tokenizer_metadata(folder, config["vocab_size"])
    mappings = list(hf_checkpoint.tensor_mappings(config, shapes))
    if not declared:
        return metadata, mappings
    more, heads = decoder_additions(
        folder, pooling, metadata["tokenizer.ggml.tokens"], mappings[0].source, shapes
    )
    return metadata | declared | more, [each for each in mappings if each.name != "output.weight"] + heads


def _write_missing(folder: Path, target: Path, name: str, reporter: Reporter) -> None:
    weights = hf_checkpoint.weight_files([path.name for path in folder.iterdir()])
    files = {tensor: folder / file for file in weights for tensor in _open(folder / file).keys()}  # noqa: SIM118
    shapes = {tensor: tuple(_open(file).get_slice(tensor).get_shape()) for tensor, file in files.items()}
    outputs = _outputs(folder, shapes, target, name)
    # A tower from before may be of another upload, so it is made again with its model.
    if is_converted(target):
        del outputs[target]
    if not outputs:
        return
    what, where = (name, target) if target in outputs else (f"the vision tower of {name}", tower_path(target))
    reporter.note(f"Converting {what} to Q8_0, once, as {where}.")
    total, done = sum(tensor.nbytes for output in outputs.values() for tensor in output.tensors), 0
    require_space(target.parent, total)

    for path, output in outputs.items():
        with replacing(path) as partial:
            with output.opened(partial) as writer:
                for tensor in output.tensors:
                    packed = _quantise(tensor, files[tensor.mapping.source])
                    writer.write_tensor_data(tensor.mapping.row_order(packed))
                    done += tensor.nbytes
                    reporter.progress(f"Converting {name}", done, total)
            record_checksum(path, partial)


@contextmanager
def new_gguf(
    path: Path,
    architecture: str,
    metadata: Mapping[str, Any],
    tensors: Iterable[tuple[str, TensorType, tuple[int, ...]]],
) -> Iterator["GGUFWriter"]:
    """A writer that has written the header, and waits for the tensors' bytes."""
    import gguf

    with closing(gguf.GGUFWriter(path, architecture)) as writer:
        for key, value in metadata.items():
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
        for name, type_, shape in tensors:
            nbytes, raw_type = type_.row_bytes(math.prod(shape)), gguf.GGMLQuantizationType(type_.id)
            writer.add_tensor_info(name, shape, np.dtype(np.float32), nbytes, raw_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        yield writer


def _open(path: Path) -> Any:
    """Maps the file anew for a tensor, which keeps only that one resident."""
    import ml_dtypes  # noqa: F401 - teaches NumPy the bfloat16 that safetensors asks it for
    from safetensors import safe_open

    return safe_open(path, "numpy")


def _quantise(output: _OutputTensor, file: Path) -> np.ndarray:
    import gguf

    source, change = _open(file).get_slice(output.mapping.source), output.mapping.within_rows
    if output.mapping.frame is not None:
        return np.ascontiguousarray(source[:][:, :, output.mapping.frame], np.float32)
    if output.mapping.rows:
        return np.concatenate([source[row : row + 1] for row in output.mapping.rows]).astype(np.float32)
    if output.type == F32:
        return change(np.asarray(source[:], np.float32).reshape(output.shape))
    count = output.shape[0]  # of rows, or of experts
    packed = np.empty((*output.shape[:-1], output.type.row_bytes(output.shape[-1])), np.uint8)
    step = max(1, _WEIGHTS_AT_ONCE // math.prod(output.shape[1:]))
    for start in range(0, count, step):
        part = source[start : min(start + step, count)]
        if output.mapping.half is not None:
            part = np.split(part, 2, axis=1)[output.mapping.half]
        floats = np.ascontiguousarray(change(part.astype(np.float32)))
        blocks = gguf.quantize(floats, gguf.GGMLQuantizationType(output.type.id))
        packed[start : start + step] = blocks.view(np.uint8)
    return packed
