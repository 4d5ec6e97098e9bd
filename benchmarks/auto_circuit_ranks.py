"""Rank GPT-2's edges with `auto-circuit`. It needs an environment of its own, so it imports nothing of interp.

python benchmarks/auto_circuit_ranks.py PAIRS.json RANKS.json
"""

import json
import re
import sys
import time
from functools import partial
from pathlib import Path

import torch
from auto_circuit.data import PromptPair, collate_fn
from auto_circuit.prune_algos import subnetwork_probing
from auto_circuit.prune_algos.mask_gradient import mask_gradient_prune_scores
from auto_circuit.types import AblationType
from auto_circuit.utils.ablation_activations import batch_src_ablations
from auto_circuit.utils.graph_utils import patchable_model
from transformer_lens import HookedTransformer, loading_from_pretrained
from transformers import AutoModelForCausalLM, AutoTokenizer

GPT2, BATCH, KEPT = "openai-community/gpt2", 8, 1000


def load():
    module, tokenizer = AutoModelForCausalLM.from_pretrained(GPT2), AutoTokenizer.from_pretrained(GPT2)
    loading_from_pretrained.AutoConfig.from_pretrained = lambda *_, **__: module.config  # it would ask for "gpt2"
    model = HookedTransformer.from_pretrained("gpt2", hf_model=module, tokenizer=tokenizer, device="cpu")
    model.cfg.use_attn_result = model.cfg.use_attn_in = model.cfg.use_split_qkv_input = model.cfg.use_hook_mlp_in = True
    return patchable_model(model.eval().requires_grad_(False), True, "last_seq", separate_qkv=True)


def batches(pairs):
    """Each is of one length, so that nothing is padded."""
    by_length = {}
    for pair in pairs:
        by_length.setdefault(len(pair[0]), []).append(PromptPair(*map(torch.tensor, pair)))
    return [collate_fn(own[at : at + BATCH]) for own in by_length.values() for at in range(0, len(own), BATCH)]


def our_name(node):
    names = {"Resid Start": "embed", "Resid End": "logits"}
    return names.get(node.name) or re.sub("^a", "", node.name.lower().replace(" ", ""))


def main():
    task = json.loads(Path(sys.argv[1]).read_text())
    model, data, found = load(), batches(task["pairs"]), {}
    torch.optim.adam = sys.modules["torch.optim.adam"]  # which it names, and torch has since hidden
    # Its mask learning would ablate with means, and is given the donors as every other method is.
    subnetwork_probing.batch_src_ablations = lambda *given, **_: batch_src_ablations(
        *given, AblationType.RESAMPLE, "corrupt"
    )
    settings = {
        "circuit_size": task["size"],
        "tree_optimisation": True,
        "regularize_lambda": 0.1,
        "epochs": task["epochs"],
    }
    methods = {
        "attribution": partial(
            mask_gradient_prune_scores, grad_function="logit", answer_function="avg_diff", mask_val=0
        ),
        "mask learning": partial(subnetwork_probing.subnetwork_probing_prune_scores, **settings),
    }
    for name, method in methods.items():
        start = time.perf_counter()
        scores = method(model, data, None)
        seconds = time.perf_counter() - start
        ranked = sorted(model.edges, key=lambda edge: -abs(float(edge.prune_score(scores))))[:KEPT]
        found[name] = {"seconds": seconds, "edges": [(our_name(edge.src), our_name(edge.dest)) for edge in ranked]}
    Path(sys.argv[2]).write_text(json.dumps(found))


if __name__ == "__main__":
    main()
