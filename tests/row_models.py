"""Small models with rows that their loss does not depend on, and the scripts that train them."""

import torch
import torch.nn.functional as F
from torch import nn

from agent.proposers.built_in import run_rewrite
from flatstep.files.rank_files import split_header
from flatten.control.baseline import flatten

WIDTH, TOKENS, LENGTH, IGNORED = 16, 40, 9, -100
PADDING = 0


class Block(nn.Module):
    def __init__(self, attention, heads):
        super().__init__()
        self.attention, self.heads = attention, heads
        self.norm, self.qkv, self.out = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 24), nn.ReLU(), nn.Linear(24, WIDTH))

    def forward(self, x, seen):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(self.attention(q, k, v, seen).transpose(1, 2).flatten(2))
        return x + F.dropout(self.mlp(x), 0.1, self.training)


def flash(q, k, v, seen):
    return F.scaled_dot_product_attention(q, k, v, seen)


def by_hand(q, k, v, seen):
    scores = (q @ k.mT * 0.3).masked_fill(~seen, torch.finfo(q.dtype).min)
    return F.dropout(scores.softmax(-1), 0.1) @ v


def softly_masked(q, k, v, seen):
    """A large score would get past such a mask."""
    return (q @ k.mT - 1e4 * ~seen).softmax(-1) @ v


def next_token(model, x, mask, labels):
    logits = model.head(x)
    return {"loss": F.cross_entropy(logits[:, :-1].reshape(-1, TOKENS), labels[:, 1:].flatten()), "logits": logits}


def _classified(model, pooled, labels):
    logits = model.head(pooled)
    return {"loss": F.cross_entropy(logits, labels.amax(1).clamp(min=0)), "logits": logits}


def first_token(model, x, mask, labels):
    return _classified(model, x[:, 0], labels)


def last_token(model, x, mask, labels):
    return _classified(model, x[torch.arange(len(x)), (mask * torch.arange(mask.shape[1])).argmax(1)], labels)


def mean_of_tokens(model, x, mask, labels):
    return _classified(model, (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1), labels)


def mean_of_all(model, x, mask, labels):
    return _classified(model, x.mean(1), labels)


def with_a_view(model, x, mask, labels):
    return _classified(model, first := x[:, 0], labels) | {"hidden": x, "first": first}


class Transformer(nn.Module):
    def __init__(self, end=next_token, attention=flash, heads=4, layers=2):
        super().__init__()
        self.end, self.table, self.head = end, nn.Embedding(TOKENS, WIDTH), nn.Linear(WIDTH, TOKENS)
        self.blocks = nn.ModuleList(Block(attention, heads) for _ in range(layers))

    def forward(self, tokens, mask, labels):
        x, seen = self.table(tokens) if tokens.dim() == 2 else tokens, mask.bool()[:, None, None]
        if self.end is next_token:
            seen = seen & torch.ones(mask.shape[1], mask.shape[1], dtype=torch.bool).tril()
        for block in self.blocks:
            x = block(x, seen)
        return self.end(self, x, mask, labels)


def padded(length=LENGTH):
    return torch.arange(length) < torch.tensor([[length], [length // 2], [2]])


def batch(mask=None, is_labelled=None):
    """Tokens, their mask and their labels. The first token of a text is its prompt."""
    mask = padded() if mask is None else mask
    tokens = torch.randint(PADDING + 1, TOKENS, mask.shape) * mask
    is_labelled = mask & (mask.cumsum(1) > 1) if is_labelled is None else is_labelled
    return tokens, mask.long(), tokens.where(is_labelled, IGNORED)


def with_rows_skipped(session, files):
    return files.carry_over(split_header(run_rewrite(session, files, "skip_rows", {}))[1])


def skip_rows(session):
    """Flatten the recording, and give it this rewrite alone. Returns the file's text."""
    flatten(session)
    files = with_rows_skipped(session, session.read(session.stored.optimized))
    files.write(session.stored.optimized)
    return files.sources[0]
