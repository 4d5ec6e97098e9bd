"""A plain model in which every receiver sums its own input, edge by edge, with nothing shared or skipped."""

import torch

from interp.models.nn.keys import Keys
from interp.models.nn.sites import NO_EDITS, Recorder, Tap


@torch.no_grad()
def run(model, tokens, donor_outputs=None, from_donor=lambda sender, receiver: False):
    """Give the final logits, and each sender's output. Where `from_donor` says so, an edge carries the donor's."""
    split = _SplitRun(model, tokens, donor_outputs, from_donor)
    for layer, block in enumerate(model.blocks):
        split.run_block(layer, block)
    return model.to_logits(split.input_of("logits"))[:, -1], split.outputs


class _SplitRun:
    """A run keeps each sender's output so far, [batch, pos, d_model], and the sum of the biases, which have no edge."""

    def __init__(self, model, tokens, donor_outputs, from_donor):
        self.cfg = model.cfg
        self.positions = torch.arange(tokens.shape[1])
        self.donor_outputs = donor_outputs
        self.from_donor = from_donor
        self.outputs = {"embed": model.add_positions(model.embed(tokens), self.positions)}
        self.biases = 0

    def input_of(self, receiver):
        total = 0
        for sender, output in self.outputs.items():
            total = total + (self.donor_outputs[sender] if self.from_donor(sender, receiver) else output)
        return self.biases + total

    def run_block(self, layer, block):
        mlp = f"mlp{layer}"
        z = self._attend(layer, block)
        if self.cfg.parallel:
            mlp_input = self.input_of(mlp)
            self._write_heads(layer, block, z)
        else:
            self._write_heads(layer, block, z)
            mlp_input = self.input_of(mlp)
        mlp_output = block.mlp(block.ln2(mlp_input))
        self.outputs[mlp] = block.ln2_post(mlp_output) if block.ln2_post else mlp_output

    def _attend(self, layer, block):
        """Give the heads' outputs, [batch, pos, head, width]."""
        attention = block.attn
        symbols = None
        if self.cfg.relational.n_heads:
            symbols = block.symbols(self.input_of(f"symbols{layer}"), self.positions)

        def project(receiver, tap=NO_EDITS):
            normed = block.ln1(self.input_of(receiver))
            queries = attention.queries(normed, self.positions, tap)
            return queries, attention.state(normed, symbols, self.positions, tap)

        def by_head(part):
            """Let each head project its own input. Any norm of the queries or keys then sees them all."""
            site = getattr(attention, f"hook_{part}")
            heads = []
            for head in range(self.cfg.n_heads):
                recorder = Recorder([site], self.positions)
                project(f"{layer}.{head}.{part}", recorder)
                heads.append(recorder.seen[site][:, :, head])
            queries, state = project(f"{layer}.0.{part}", Tap({site: lambda _: torch.stack(heads, 2)}))
            return queries[part] if part == "q" else state[part]

        queries = {"q": by_head("q")}
        keys = {"k": Keys(by_head("k")), "v": Keys(by_head("v"))}
        if self.cfg.n_relations:
            relation_queries, _ = project(f"relations{layer}.q")
            _, relation_state = project(f"relations{layer}.k")
            queries["relation"] = relation_queries["relation"]
            keys["relation"] = Keys(relation_state["relation"])
        return attention.attend(queries, keys, None, NO_EDITS)

    def _write_heads(self, layer, block, z):
        attention = block.attn
        bias = attention.write(0 * z)
        rescaling = 1
        if block.ln1_post:
            together = attention.write(z)
            rescaling = block.ln1_post(together) / together
        for head in range(self.cfg.n_heads):
            is_this_head = torch.arange(self.cfg.n_heads) == head
            written = attention.write(z * is_this_head[:, None]) - bias
            self.outputs[f"{layer}.{head}"] = written * rescaling
        self.biases = self.biases + bias
