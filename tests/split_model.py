"""A plain model in which every receiver sums its own input, edge by edge, with nothing shared or skipped."""

import torch

from interp.models.nn.keys import Keys
from interp.models.nn.sites import NO_EDITS, Recorder, Tap


@torch.no_grad()
def run(model, tokens, donor_outputs=None, from_donor=lambda sender, receiver: False):
    """The final logits, and each sender's output. Where `from_donor` says so, an edge carries the donor's."""
    cfg, positions = model.cfg, torch.arange(tokens.shape[1])
    outputs, biases = {"embed": model.add_positions(model.embed(tokens), positions)}, 0

    def total(receiver, senders=None):
        return biases + sum(
            (donor_outputs if from_donor(each, receiver) else outputs)[each] for each in senders or outputs
        )

    for layer, block in enumerate(model.blocks):
        attention, before, biases_before = block.attn, list(outputs), biases
        symbols = block.symbols(total(f"symbols{layer}"), positions) if cfg.relational.n_heads else None

        def projected(receiver, tap=NO_EDITS, block=block, symbols=symbols):
            normed = block.ln1(total(receiver))
            return block.attn.queries(normed, positions, tap), block.attn.state(normed, symbols, positions, tap)

        def by_head(part, side, layer=layer, projected=projected, attention=attention):
            """Each head projects its own input. Any norm of the queries or keys then sees them all."""
            site, heads = getattr(attention, f"hook_{part}"), []
            for head in range(cfg.n_heads):
                projected(f"{layer}.{head}.{part}", recorder := Recorder([site], positions))
                heads.append(recorder.seen[site][:, :, head])
            return projected(f"{layer}.0.{part}", Tap({site: lambda _: torch.stack(heads, 2)}))[side][part]

        queries, state = {"q": by_head("q", 0)}, {"k": by_head("k", 1), "v": by_head("v", 1)}
        if cfg.n_relations:
            queries["relation"] = projected(f"relations{layer}.q")[0]["relation"]
            state["relation"] = projected(f"relations{layer}.k")[1]["relation"]
        z = attention.attend(queries, {name: Keys(each) for name, each in state.items()}, None, NO_EDITS)
        bias = attention.write(0 * z)
        rescaled = block.ln1_post(attention.write(z)) / attention.write(z) if block.ln1_post else 1
        for head in range(cfg.n_heads):
            written = attention.write(z * (torch.arange(cfg.n_heads) == head)[:, None]) - bias
            outputs[f"{layer}.{head}"] = written * rescaled
        biases = biases_before if cfg.parallel else biases_before + bias
        outputs[f"mlp{layer}"] = block.mlp(block.ln2(total(f"mlp{layer}", before if cfg.parallel else None)))
        if block.ln2_post:
            outputs[f"mlp{layer}"] = block.ln2_post(outputs[f"mlp{layer}"])
        biases = biases_before + bias
    return model.to_logits(total("logits"))[:, -1], outputs
