"""A drafter's logits by speculators' own modules, in float32."""

import tempfile

import numpy as np
import torch
from speculators import SpeculatorModel, SpeculatorModelConfig

from tests.support.random_drafters import matrix_of, output_matrix, save


def load(folder, target):
    """speculators also reads the target's safetensors, so those are made from the GGUF."""
    config = SpeculatorModelConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    embedding = matrix_of(target, "token_embd.weight")
    weights = {"model.embed_tokens.weight": embedding, "lm_head.weight": output_matrix(target)}
    weights["model.norm.weight"] = np.ones(embedding.shape[1], np.float32)
    with tempfile.TemporaryDirectory() as verifier:
        save(verifier, {"model_type": "llama", "hidden_size": embedding.shape[1]}, weights)
        config.speculators_config.verifier.name_or_path = verifier
        return SpeculatorModel.from_pretrained(folder, config=config).float().eval().requires_grad_(False)


class Reference:
    def __init__(self, folder, target):
        model = self.model = load(folder, target)
        self.tokens = np.arange(model.draft_vocab_size) + (model.d2t.numpy() if model.use_draft_vocab else 0)
        model.embed_tokens.weight[:] = torch.from_numpy(matrix_of(target, "token_embd.weight"))
        model.lm_head.weight[:] = torch.from_numpy(output_matrix(target)[self.tokens])
        self.is_eagle = model.config.speculators_model_type == "eagle3"

    def rows(self, taps, ids, drafts):
        """Logits over the target's vocabulary for each draft, and DSpark's confidences.

        `taps` is [positions, taps, width] for `ids` but the last, which is the anchor.
        """
        fused = torch.from_numpy(taps).flatten(1)[None]
        logits, confidences = (self._eagle if self.is_eagle else self._block)(fused, ids, drafts)
        whole = np.full((len(drafts), self.model.verifier_vocab_size), np.nan, np.float32)
        whole[:, self.tokens] = logits.numpy()
        return whole, confidences

    def _eagle(self, fused, ids, drafts):
        found, row = [], len(ids) - 2
        hook = self.model.lm_head.register_forward_hook(lambda *call: found.append(call[2][0, row]))
        shifted = torch.tensor([[*ids[1:], *drafts]])
        padded = torch.nn.functional.pad(fused, (0, 0, 0, len(drafts)))
        with torch.compiler.set_stance("force_eager"):
            self.model(padded, shifted, torch.zeros_like(shifted), ttt_steps=len(drafts))
        hook.remove()
        return torch.stack(found), None

    def _block(self, fused, ids, drafts):
        model, anchor, block = self.model, len(ids) - 1, self.model.block_size
        padded, tokens = (
            torch.nn.functional.pad(fused, (0, 0, 0, block + 1)),
            torch.tensor([ids + [0] * block]),
        )
        at_anchor = torch.arange(tokens.shape[1])[None] == anchor
        model._create_attention_mask = self._by_row(anchor, block, tokens.shape[1])
        last = torch.zeros(*tokens.shape, model.hidden_size)
        hidden, logits, *_ = model._backbone_forward(
            padded, tokens, at_anchor, last, 0 * tokens, max_anchors=1
        )
        first = 0 if model.config.sample_from_anchor else 1
        hidden, logits = hidden[0, first:][: len(drafts)], logits[0, first:][: len(drafts)]
        previous, confidences = torch.tensor([ids[-1], *drafts[:-1]]), None
        if selector := getattr(model, "candidate_selector", None):
            every = torch.arange(logits.shape[1]).expand_as(logits)
            logits = selector.score_candidates(logits, hidden, previous, every)
        if markov := getattr(model, "markov_head", None):
            logits = logits + markov.block_bias(prev_token_ids=previous, hidden_states=hidden)
            features = [hidden, markov.prev_embeddings(previous)][
                : 1 + model.config.confidence_head_with_markov
            ]
            confidences = model.confidence_head(torch.cat(features, -1)).sigmoid().numpy()
        return logits, confidences

    def _by_row(self, anchor, block, length):
        """Its own masks, but with a window that moves with each row, as at inference in other engines."""

        def mask(**arguments):
            scores = type(self.model)._create_attention_mask(self.model, **arguments)
            if window := arguments["sliding_window"]:
                rows = anchor + torch.arange(block)
                keys = torch.cat([torch.arange(length), rows])
                scores = scores.masked_fill(keys <= rows[:, None] - window, -torch.inf)
            return scores

        return mask
