"""Convert a dense llama checkpoint from safetensors to a Q8_0 GGUF that llama.cpp also runs."""

import math
import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hipfire_cli.errors import ModelError
from hipfire_cli.weights import checkpoint
from hipfire_cli.weights.gguf_file import open_gguf
from hipfire_cli.weights.hub import require_space
from hipfire_cli.weights.reporter import SILENT, Reporter
from hipfire_cli.weights.types import F16, F32, Q8_0, TensorType

# Raise this when the output changes, and older conversions are made again.
FORMAT_VERSION = 1
FORMAT_VERSION_KEY = "hipfire.conversion_version"

_WEIGHTS_AT_ONCE = 1 << 20
_BLOCK_TENSORS = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


@dataclass(frozen=True)
class _Job:
    name: str
    source_name: str
    shape: tuple[int, ...]

    @property
    def type(self) -> TensorType:
        if len(self.shape) == 1:
            return F32
        return F16 if self.shape[-1] % Q8_0.block_weights else Q8_0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.type.row_bytes(self.shape[-1])


def converted_path(home: Path, repository: str) -> Path:
    return home / "models" / f"{repository}-Q8_0.gguf"


def is_converted(path: Path) -> bool:
    """Whether `path` is a whole conversion in the current format."""
    try:
        return open_gguf(path).metadata.integer(FORMAT_VERSION_KEY) == FORMAT_VERSION
    except ModelError:
        return False


def convert(folder: Path, target: Path, name: str, reporter: Reporter = SILENT) -> None:
    """`target` appears whole or not at all. A second process waits for the first and reuses its work."""
    from filelock import FileLock
    from safetensors import SafetensorError

    partial = target.with_suffix(".partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_suffix(".lock")):
            if is_converted(target):
                return
            reporter.note(f"Converting {name} to Q8_0, once, as {target}.")
            try:
                _write(folder, partial, name, reporter)
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise ModelError(f"cannot write {target}: {error}. HIPFIRE_HOME chooses another folder") from error
    except KeyError as key:
        raise ModelError(f"cannot convert {folder}: its description lacks {key}") from key
    except (IndexError, SafetensorError, TypeError, ValueError) as error:
        raise ModelError(f"cannot convert {folder}: {error}") from error


def _write(folder: Path, path: Path, name: str, reporter: Reporter) -> None:
    import gguf

    config = checkpoint.read_config(folder / "config.json", name)
    metadata = checkpoint.model_metadata(config) | checkpoint.tokenizer_metadata(folder, config["vocab_size"])
    metadata |= {
        "general.name": name,
        "general.file_type": int(gguf.LlamaFileType.MOSTLY_Q8_0),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        FORMAT_VERSION_KEY: FORMAT_VERSION,
    }
    weights = folder / checkpoint.WEIGHTS_FILE
    jobs = [
        _Job(f"{ours}.weight", f"{theirs}.weight", tuple(_source(weights, f"{theirs}.weight").get_shape()))
        for ours, theirs in _tensor_names(config)
    ]
    head_size = int(metadata["llama.attention.key_length"])
    total, done = sum(job.nbytes for job in jobs), 0
    require_space(path.parent, total)

    with closing(gguf.GGUFWriter(path, "llama")) as writer:
        for key, value in metadata.items():
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
        for job in jobs:
            raw_type = gguf.GGMLQuantizationType(job.type.id)
            writer.add_tensor_info(job.name, job.shape, np.dtype(np.float32), job.nbytes, raw_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for job in jobs:
            writer.write_tensor_data(_quantise(job, _source(weights, job.source_name), head_size))
            done += job.nbytes
            reporter.progress(f"Converting {name}", done, total)
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _tensor_names(config: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "token_embd", "model.embed_tokens"
    for layer in range(config["num_hidden_layers"]):
        for ours, theirs in _BLOCK_TENSORS.items():
            yield f"blk.{layer}.{ours}", f"model.layers.{layer}.{theirs}"
    yield "output_norm", "model.norm"
    if not config.get("tie_word_embeddings"):
        yield "output", "lm_head"


def _source(path: Path, name: str) -> Any:
    """A slice that reads only the rows asked for. Mapping anew for each keeps one tensor resident."""
    import ml_dtypes  # noqa: F401 - teaches NumPy the bfloat16 that safetensors asks it for
    from safetensors import safe_open

    file: Any = safe_open(path, "numpy")
    return file.get_slice(name)


def _quantise(job: _Job, source: Any, head_size: int) -> np.ndarray:
    import gguf

    if job.type == F32:
        return np.asarray(source[:], np.float32)
    rows, width = job.shape
    packed = np.empty((rows, job.type.row_bytes(width)), np.uint8)
    step = max(1, _WEIGHTS_AT_ONCE // width)
    for start in range(0, rows, step):
        floats = source[start : min(start + step, rows)].astype(np.float32)
        blocks = gguf.quantize(floats, gguf.GGMLQuantizationType(job.type.id))
        packed[start : start + step] = blocks.view(np.uint8)
    if job.name.endswith(("attn_q.weight", "attn_k.weight")):
        # transformers rotates row i of a head with row i + half; GGUF's llama rotates neighbours.
        packed = packed.reshape(-1, 2, head_size // 2, packed.shape[1]).swapaxes(1, 2).reshape(rows, -1)
    return packed
