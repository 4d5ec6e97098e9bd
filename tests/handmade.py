"""A model built by hand to solve ABA and ABB in the three stages, so that the right answer of each analysis is known.

Head 0.1 abstracts: an item looks for its first copy in the line, and writes "A" or "B". Head 1.2 induces: it averages
what the third items wrote. Head 2.0 retrieves: it looks at the query item with that variable, and copies it. Every
other head is weak noise that also reaches the logits.
"""

import torch

import interp
from interp import Head
from interp.models.config import ModelConfig
from interp.training.items import made_up_tokenizer

SHOTS = 2
ABSTRACTION, INDUCTION, RETRIEVAL = Head(0, 1), Head(1, 2), Head(2, 0)
MOVED = {"abstraction": Head(1, 1), "induction": Head(2, 2), "retrieval": Head(3, 0)}
_TOKENS, _WIDTH = 27, 40
_IDENTITY = torch.eye(_TOKENS)
# Where things are in the residual stream.
TOKEN, SLOT, IN_QUERY, ONE, VARIABLE, PREDICTED, OUTPUT, PREVIOUS, LINE = 0, 27, 33, 34, 35, 37, 39, 70, 100


@torch.no_grad()
def build(distracting=(), mute=(), misleading=()):
    """Planted faults: the retrieval head cannot look away from `distracting` items, and cannot copy `mute` ones.

    A `misleading` item draws the induction head's attention, which then reports that item's place as the rule.
    """
    model = _noise(n_layers=3)
    _abstract(model, ABSTRACTION, TOKEN)

    q, k, v, out = _cleared(model, INDUCTION)
    q[0, ONE], k[0, SLOT + 4] = 20, 1
    k[0, [TOKEN + item for item in misleading]] = 2
    v[0, VARIABLE] = v[1, VARIABLE + 1] = out[PREDICTED, 0] = out[PREDICTED + 1, 1] = 1

    q, k, v = _retrieve(model, RETRIEVAL)
    q[0, PREDICTED] = q[1, PREDICTED + 1] = 3  # soft, so that the other item is copied a little too
    k[0, SLOT] = k[1, SLOT + 2] = 1
    k[2, [TOKEN + item for item in distracting]] = 0.3
    v[list(mute)] = 0
    return model.eval()


@torch.no_grad()
def build_moved():
    """The same stages at other tokens: abstraction at the newlines, and induction at the query's first item.

    Head 0.3 brings each third item to its newline. That is a token and no rule, so it belongs to no stage.
    """
    model, lines = _noise(n_layers=4), torch.eye(11)
    model.pos_embed.weight[:, LINE : LINE + 11] = lines[torch.arange(64) // 6]
    q, k, v, out = _cleared(model, Head(0, 3))
    q[0, SLOT + 5], k[0, SLOT + 4], q[1, ONE], k[1, SLOT + 1] = 45, 1, 20, 1  # other tokens rest on a separator
    q[2:13, LINE : LINE + 11], k[2:13, LINE : LINE + 11] = 10 * lines, lines
    v[:_TOKENS, TOKEN : TOKEN + _TOKENS] = out[PREVIOUS : PREVIOUS + _TOKENS, :_TOKENS] = _IDENTITY
    _abstract(model, MOVED["abstraction"], PREVIOUS)

    q, k, v, out = _cleared(model, MOVED["induction"])
    q[0, SLOT], k[0, SLOT + 5], q[1, ONE], k[1, SLOT + 1] = 40, 1, 20, 1
    v[0, VARIABLE], v[0, VARIABLE + 1], out[PREDICTED, 0] = 1, -1, 1

    q, k, _ = _retrieve(model, MOVED["retrieval"])
    q[0, ONE], k[0, PREDICTED] = 3, 1
    return model.eval()


def _noise(n_layers):
    shape = {"d_vocab": _TOKENS, "d_model": 4 * _WIDTH, "d_mlp": 1, "n_layers": n_layers, "n_ctx": 64}
    model = interp.HookedModel(
        ModelConfig(**shape, sensory={"n_heads": 4}, norm="none", scale_by_width=False, tie_embeddings=False)
    )
    model.tokenizer = made_up_tokenizer(_TOKENS - 3, 0)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.copy_(torch.randn(parameter.shape, generator=generator) * (0.02 if ".attn." in name else 0))

    model.embed.weight[:, TOKEN : TOKEN + _TOKENS] = model.unembed.weight[:, OUTPUT : OUTPUT + _TOKENS] = _IDENTITY
    positions = torch.arange(64)
    model.pos_embed.weight[positions, SLOT + positions % 6] = 1
    model.pos_embed.weight[6 * SHOTS :, IN_QUERY] = model.pos_embed.weight[:, ONE] = 1
    return model


def _abstract(model, head, item):
    """It looks for the first copy of the token that stands at `item` in the residual stream."""
    q, k, v, out = _cleared(model, head)
    q[:_TOKENS, item : item + _TOKENS], k[:_TOKENS, TOKEN : TOKEN + _TOKENS] = 30 * _IDENTITY, _IDENTITY
    q[_TOKENS, ONE], k[_TOKENS, [SLOT, SLOT + 2]] = 15, 1
    v[0, SLOT] = v[1, SLOT + 2] = out[VARIABLE, 0] = out[VARIABLE + 1, 1] = 1


def _retrieve(model, head):
    """It copies the query's items. The caller makes it prefer one."""
    q, k, v, out = _cleared(model, head)
    q[2, ONE], k[2, IN_QUERY], k[2, [SLOT, SLOT + 2]] = 20, 1, 1
    v[:_TOKENS, TOKEN : TOKEN + _TOKENS], out[OUTPUT : OUTPUT + _TOKENS, :_TOKENS] = _IDENTITY, 10 * _IDENTITY
    return q, k, v


def _cleared(model, head):
    stream, own = model.blocks[head.layer].attn.sensory, slice(head.index * _WIDTH, (head.index + 1) * _WIDTH)
    return [
        part.zero_()
        for part in (stream.q.weight[own], stream.k.weight[own], stream.v.weight[own], stream.out.weight[:, own])
    ]
