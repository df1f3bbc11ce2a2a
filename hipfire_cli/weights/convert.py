"""Convert a checkpoint from safetensors to a Q8_0 GGUF that llama.cpp also runs."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hipfire_cli.errors import ModelError
from hipfire_cli.reporter import SILENT, Reporter
from hipfire_cli.system.files import replacing, require_space, unfinished
from hipfire_cli.weights import hf_checkpoint
from hipfire_cli.weights.checksum import matches_checksum, record_checksum
from hipfire_cli.weights.gguf_file import open_gguf
from hipfire_cli.weights.gguf_header import DEFAULT_ALIGNMENT
from hipfire_cli.weights.tensor import F16, F32, Q8_0, TensorType

if TYPE_CHECKING:
    from gguf import GGUFWriter

# Raise this when the output changes, and older conversions are made again.
FORMAT_VERSION = 1
FORMAT_VERSION_KEY = "hipfire.conversion_version"

_WEIGHTS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class _OutputTensor:
    """A tensor to write."""

    mapping: hf_checkpoint.TensorMapping
    source_shape: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        if self.mapping.half is not None:
            experts, rows, width = self.source_shape
            return experts, rows // 2, width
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


def converted_path(home: Path, repository: str) -> Path:
    return home / "models" / f"{repository}-Q8_0.gguf"


def conversion_files(target: Path) -> list[Path]:
    """The conversion, then what an interrupted one may have left."""
    return [target, target.with_suffix(".partial"), *unfinished(target)]


def is_converted(path: Path, *, remember: bool = False) -> bool:
    """Whether `path` is an undamaged conversion in the current format. `remember` is `matches_checksum`'s."""
    try:
        is_current = open_gguf(path).metadata.integer(FORMAT_VERSION_KEY) == FORMAT_VERSION
        return is_current and matches_checksum(path, remember=remember)
    except ModelError:
        return False


def convert(folder: Path, target: Path, name: str, reporter: Reporter = SILENT) -> None:
    """Convert the checkpoint in `folder`.

    `target` appears whole or not at all. A second process waits for the first and reuses its work.
    """
    from filelock import FileLock

    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with _explained(folder), FileLock(target.with_suffix(".lock")):
            if is_converted(target):
                return
            reporter.note(f"Converting {name} to Q8_0, once, as {target}.")
            for leftover in conversion_files(target)[1:]:
                leftover.unlink(missing_ok=True)
            with replacing(target) as partial:
                _write(folder, partial, name, reporter)
                record_checksum(target, partial)
    except OSError as error:
        raise ModelError(
            f"cannot write {target}: {error.strerror or error}. HIPFIRE_HOME chooses another folder"
        ) from error


def write_header(folder: Path, shapes: Mapping[str, tuple[int, ...]], path: Path, name: str) -> int:
    """Write only the header of a conversion, from the shapes of its sources. Returns the whole one's size."""
    with _explained(folder):
        architecture, metadata, outputs = _contents(folder, shapes, name)
        with new_gguf(path, architecture, metadata, (output.entry for output in outputs)):
            pass
    sizes = path.stat().st_size, *(output.nbytes for output in outputs)
    return sum(size + -size % DEFAULT_ALIGNMENT for size in sizes)


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except KeyError as key:
        raise ModelError(f"cannot convert {folder}: it lacks {key}") from key
    except (ArithmeticError, IndexError, SafetensorError, TypeError, ValueError) as error:
        raise ModelError(f"cannot convert {folder}: {error}") from error


def _contents(
    folder: Path, shapes: Mapping[str, tuple[int, ...]], name: str
) -> tuple[str, dict[str, Any], list[_OutputTensor]]:
    """A conversion's architecture, metadata and tensors."""
    import gguf

    config = hf_checkpoint.read_config(folder / "config.json", name)
    metadata = hf_checkpoint.model_metadata(config, has_head=hf_checkpoint.HEAD_PROJECTION in shapes)
    metadata |= hf_checkpoint.tokenizer_metadata(folder, config["vocab_size"])
    metadata |= {
        "general.name": name,
        "general.file_type": int(gguf.LlamaFileType.MOSTLY_Q8_0),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        FORMAT_VERSION_KEY: FORMAT_VERSION,
    }
    outputs = [
        _OutputTensor(each, shapes[each.source]) for each in hf_checkpoint.tensor_mappings(config, shapes)
    ]
    return hf_checkpoint.architecture_of(config), metadata, outputs


def _write(folder: Path, path: Path, name: str, reporter: Reporter) -> None:
    weights = hf_checkpoint.weight_files([path.name for path in folder.iterdir()])
    files = {tensor: folder / file for file in weights for tensor in _open(folder / file).keys()}  # noqa: SIM118
    shapes = {tensor: tuple(_open(file).get_slice(tensor).get_shape()) for tensor, file in files.items()}
    architecture, metadata, outputs = _contents(folder, shapes, name)
    total, done = sum(output.nbytes for output in outputs), 0
    require_space(path.parent, total)

    with new_gguf(path, architecture, metadata, (output.entry for output in outputs)) as writer:
        for output in outputs:
            writer.write_tensor_data(
                output.mapping.row_order(_quantise(output, files[output.mapping.source]))
            )
            done += output.nbytes
            reporter.progress(f"Converting {name}", done, total)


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
