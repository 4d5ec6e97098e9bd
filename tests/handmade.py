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
ABSTRACTION = Head(0, 1)
INDUCTION = Head(1, 2)
RETRIEVAL = Head(2, 0)
MOVED = {"abstraction": Head(1, 1), "induction": Head(2, 2), "retrieval": Head(3, 0)}
_TOKENS = 27
_WIDTH = 40  # of a head
_IDENTITY = torch.eye(_TOKENS)

# Where things start in the residual stream.
TOKEN = 0  # which token this is
SLOT = 27  # which of a line's six places it has: items are at 0, 2 and 4, and the newline at 5
IN_QUERY = 33  # whether it is in the last line
ONE = 34  # a constant
VARIABLE = 35  # "A" or "B", as the abstraction head writes it
PREDICTED = 37  # the variable that the induction head expects
OUTPUT = 39  # the logits
PREVIOUS = 70  # the third item, at its newline
LINE = 100  # which line it is in


@torch.no_grad()
def build(distracting=(), mute=(), misleading=()):
    """Build the model, with faults planted for the items that are named.

    The retrieval head cannot look away from `distracting` items, and cannot copy `mute` ones.
    A `misleading` item draws the induction head's attention, which then reports that item's place as the rule.
    """
    model = _noise(n_layers=3)
    _abstract(model, ABSTRACTION, TOKEN)

    q, k, v, out = _cleared(model, INDUCTION)
    q[0, ONE] = 20
    k[0, SLOT + 4] = 1
    k[0, [TOKEN + token for token in misleading]] = 2
    v[0, VARIABLE] = v[1, VARIABLE + 1] = 1
    out[PREDICTED, 0] = out[PREDICTED + 1, 1] = 1

    q, k, v = _retrieve(model, RETRIEVAL)
    q[0, PREDICTED] = q[1, PREDICTED + 1] = 3  # soft, so that the other item is copied a little too
    k[0, SLOT] = k[1, SLOT + 2] = 1
    k[2, [TOKEN + token for token in distracting]] = 0.3
    v[list(mute)] = 0
    return model.eval()


@torch.no_grad()
def build_moved():
    """Build the same stages at other tokens: abstraction at the newlines, and induction at the query's first item.

    Head 0.3 brings each third item to its newline. That is a token and no rule, so it belongs to no stage.
    """
    model = _noise(n_layers=4)
    _bring_third_item_to_newline(model, Head(0, 3))
    _abstract(model, MOVED["abstraction"], PREVIOUS)

    q, k, v, out = _cleared(model, MOVED["induction"])
    q[0, SLOT] = 40
    k[0, SLOT + 5] = 1
    _rest_on_a_separator(q, k)
    v[0, VARIABLE] = 1
    v[0, VARIABLE + 1] = -1
    out[PREDICTED, 0] = 1

    q, k, _ = _retrieve(model, MOVED["retrieval"])
    q[0, ONE] = 3
    k[0, PREDICTED] = 1
    return model.eval()


def _noise(n_layers):
    """Build a model whose embeddings are laid out as above, and whose heads are all weak noise."""
    shape = {"d_vocab": _TOKENS, "d_model": 4 * _WIDTH, "d_mlp": 1, "n_layers": n_layers, "n_ctx": 64}
    config = ModelConfig(**shape, sensory={"n_heads": 4}, norm="none", scale_by_width=False, tie_embeddings=False)
    model = interp.HookedModel(config)
    model.tokenizer = made_up_tokenizer(_TOKENS - 3, 0)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        spread = 0.02 if ".attn." in name else 0
        parameter.copy_(torch.randn(parameter.shape, generator=generator) * spread)

    model.embed.weight[:, TOKEN : TOKEN + _TOKENS] = _IDENTITY
    model.unembed.weight[:, OUTPUT : OUTPUT + _TOKENS] = _IDENTITY
    positions = torch.arange(64)
    model.pos_embed.weight[positions, SLOT + positions % 6] = 1
    model.pos_embed.weight[6 * SHOTS :, IN_QUERY] = 1
    model.pos_embed.weight[:, ONE] = 1
    return model


def _bring_third_item_to_newline(model, head):
    lines = torch.eye(11)
    model.pos_embed.weight[:, LINE : LINE + 11] = lines[torch.arange(64) // 6]
    q, k, v, out = _cleared(model, head)
    q[0, SLOT + 5] = 45
    k[0, SLOT + 4] = 1
    _rest_on_a_separator(q, k)
    q[2:13, LINE : LINE + 11] = 10 * lines
    k[2:13, LINE : LINE + 11] = lines
    v[:_TOKENS, TOKEN : TOKEN + _TOKENS] = _IDENTITY
    out[PREVIOUS : PREVIOUS + _TOKENS, :_TOKENS] = _IDENTITY


def _rest_on_a_separator(q, k):
    """Make a head look at a separator from every token at which it has nothing else to look for."""
    q[1, ONE] = 20
    k[1, SLOT + 1] = 1


def _abstract(model, head, source):
    """Make the head look for the first copy of the token that stands at `source` in the residual stream."""
    q, k, v, out = _cleared(model, head)
    q[:_TOKENS, source : source + _TOKENS] = 30 * _IDENTITY
    k[:_TOKENS, TOKEN : TOKEN + _TOKENS] = _IDENTITY
    q[_TOKENS, ONE] = 15
    k[_TOKENS, [SLOT, SLOT + 2]] = 1
    v[0, SLOT] = v[1, SLOT + 2] = 1
    out[VARIABLE, 0] = out[VARIABLE + 1, 1] = 1


def _retrieve(model, head):
    """Make the head copy the query's items. The caller makes it prefer one."""
    q, k, v, out = _cleared(model, head)
    q[2, ONE] = 20
    k[2, IN_QUERY] = 1
    k[2, [SLOT, SLOT + 2]] = 1
    v[:_TOKENS, TOKEN : TOKEN + _TOKENS] = _IDENTITY
    out[OUTPUT : OUTPUT + _TOKENS, :_TOKENS] = 10 * _IDENTITY
    return q, k, v


def _cleared(model, head):
    """Zero the head's weights, and give views of them: q, k and v as [width, d_model], and out as [d_model, width]."""
    stream = model.blocks[head.layer].attn.sensory
    of_head = slice(head.index * _WIDTH, (head.index + 1) * _WIDTH)
    weights = [stream.q.weight[of_head], stream.k.weight[of_head], stream.v.weight[of_head]]
    weights.append(stream.out.weight[:, of_head])
    return [weight.zero_() for weight in weights]
