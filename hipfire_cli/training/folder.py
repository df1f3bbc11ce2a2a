"""A job's folder: the drafter in speculators' layout, and under `training/` what lets the job resume."""

import json
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

import torch
from safetensors.torch import save

from hipfire_cli.errors import UsageError
from hipfire_cli.system.files import PRIVATE, exclusive, make_private_folder, replacing
from hipfire_cli.training.modules import Drafter
from hipfire_cli.training.recipe import EPS, ROPE_BASE, Shape
from hipfire_cli.weights.hf_checkpoint import CONFIG_FILE, WEIGHTS_FILE, read_json

FORMAT = 1
_WORK = "training"
_CLASSES = {"eagle3": "Eagle3DraftModel", "dflash": "DFlashDraftModel", "dspark": "DSparkDraftModel"}


class Folder:
    def __init__(self, path: Path) -> None:
        self.path, self.work = path, path / _WORK
        self._job, self._checkpoint = self.work / "job.json", self.work / "checkpoint.pt"
        self.finished = self.work / "finished"  # exists between one round's end and the next one's training

    @contextmanager
    def claimed(self, rank: int) -> Iterator[None]:
        def refuse() -> NoReturn:
            raise UsageError(f"Another `hipfire train` is using {self.path}.")

        foreign = self.path.exists() and any(entry.name != _WORK for entry in self.path.iterdir())
        if foreign and not self._job.exists():
            raise UsageError(f"{self.path} holds other files, which would be at risk. Give -o a new folder.")
        make_private_folder(self.work)
        with exclusive(self.work / f"{rank}.lock", refuse):
            yield

    def begin(self, model: str, shape: Shape, held_out: list[str]) -> list[str]:
        """Records a new job, or checks that it is the one begun here. Returns what that holds out."""
        job = {"format": FORMAT, "model": model, **asdict(shape)}
        if not self._job.exists():
            with replacing(self._job, PRIVATE) as partial:
                partial.write_text(json.dumps(job | {"held_out": held_out}, indent=2) + "\n")
        begun = read_json(self._job)
        for key, value in job.items():
            if begun.get(key) != value:
                was = f"another {key}" if key == "model" else f"{key} {begun.get(key)}, not {value}"
                raise UsageError(f"The training in {self.path} was begun with {was}. Give -o a new folder.")
        return list(begun.get("held_out", held_out))

    def load_checkpoint(self) -> dict[str, Any] | None:
        try:
            with zipfile.ZipFile(self._checkpoint) as archive:
                if archive.testzip():  # PyTorch writes checksums, but does not read them.
                    raise zipfile.BadZipFile
            return dict(torch.load(self._checkpoint, "cpu", weights_only=True))
        except FileNotFoundError:
            return None
        except (EOFError, OSError, RuntimeError, pickle.UnpicklingError, zipfile.BadZipFile) as error:
            raise UsageError(
                f"{self._checkpoint} is damaged. Delete it to train anew on the same replies."
            ) from error

    def save_checkpoint(self, content: dict[str, Any]) -> None:
        with replacing(self._checkpoint, PRIVATE) as partial, partial.open("wb") as file:
            try:
                torch.save(content, file)
            except RuntimeError as error:  # After a failed write, PyTorch fails again as it closes.
                if isinstance(error.__context__, OSError):
                    raise error.__context__ from None
                raise
        self.finished.unlink(missing_ok=True)

    def export(self, module: Drafter, tokens: torch.Tensor, target: str | None) -> None:
        """Writes the drafter. `tokens` is its vocabulary, and `target` the model's safetensors repository."""
        tensors = {
            name: value.to("cpu", torch.bfloat16).contiguous() for name, value in module.exported().items()
        }
        if len(tokens) < module.shape.target_vocabulary:
            tensors["d2t"] = tokens - torch.arange(len(tokens))
            tensors["t2d"] = torch.isin(torch.arange(module.shape.target_vocabulary), tokens)
        rank = tensors["markov_head.markov_w1.weight"].shape[1] if module.shape.kind == "dspark" else 0
        with replacing(self.path / CONFIG_FILE) as config, replacing(self.path / WEIGHTS_FILE) as weights:
            weights.write_bytes(save(tensors, {"format": "pt"}))
            config.write_text(json.dumps(_config(module.shape, len(tokens), rank, target), indent=2) + "\n")


def _config(s: Shape, vocabulary: int, markov_rank: int, target: str | None) -> dict[str, Any]:
    config: dict[str, Any] = {
        "architectures": [_CLASSES[s.kind]],
        "speculators_model_type": s.kind,
        "speculators_config": {
            "algorithm": s.kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": s.drafts}],
            "verifier": {"name_or_path": target, "architectures": []},
        },
        "draft_vocab_size": vocabulary,
        "dtype": "bfloat16",
        "transformer_layer_config": {
            "model_type": "qwen3" if s.block else "llama",
            "vocab_size": s.target_vocabulary,
            "hidden_size": s.width,
            "intermediate_size": s.ffn_width,
            "num_hidden_layers": s.layers,
            "num_attention_heads": s.heads,
            "num_key_value_heads": s.kv_heads,
            "head_dim": s.head_size,
            "hidden_act": "silu",
            "max_position_embeddings": 1 << 18,
            "rms_norm_eps": EPS,
            "rope_parameters": {"rope_type": "default", "rope_theta": ROPE_BASE},
            "tie_word_embeddings": False,
        },
    }
    if not s.block:
        return config | {"eagle_aux_hidden_state_layer_ids": s.taps, "norm_before_residual": True}
    config |= {
        "aux_hidden_state_layer_ids": s.taps,
        "block_size": s.block,
        "mask_token_id": s.mask_token,
        "sample_from_anchor": not s.first_draft,
    }
    return config | ({"markov_rank": markov_rank, "enable_confidence_head": True} if markov_rank else {})
