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

GPT2 = "openai-community/gpt2"
BATCH = 8
KEPT = 1000  # edges


def load():
    module = AutoModelForCausalLM.from_pretrained(GPT2)
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    loading_from_pretrained.AutoConfig.from_pretrained = lambda *_, **__: module.config  # it would ask for "gpt2"
    model = HookedTransformer.from_pretrained("gpt2", hf_model=module, tokenizer=tokenizer, device="cpu")
    model.cfg.use_attn_result = True
    model.cfg.use_attn_in = True
    model.cfg.use_split_qkv_input = True
    model.cfg.use_hook_mlp_in = True
    return patchable_model(model.eval().requires_grad_(False), True, "last_seq", separate_qkv=True)


def batches(pairs):
    """Put the pairs in batches of one length each, so that nothing is padded."""
    by_length = {}
    for pair in pairs:
        prompt_pair = PromptPair(*map(torch.tensor, pair))
        by_length.setdefault(len(pair[0]), []).append(prompt_pair)
    collated = []
    for of_length in by_length.values():
        for start in range(0, len(of_length), BATCH):
            collated.append(collate_fn(of_length[start : start + BATCH]))
    return collated


def our_name(node):
    names = {"Resid Start": "embed", "Resid End": "logits"}
    return names.get(node.name) or re.sub("^a", "", node.name.lower().replace(" ", ""))


def ablate_with_donors(*arguments, **_):
    return batch_src_ablations(*arguments, AblationType.RESAMPLE, "corrupt")


def main():
    task = json.loads(Path(sys.argv[1]).read_text())
    model = load()
    data = batches(task["pairs"])
    torch.optim.adam = sys.modules["torch.optim.adam"]  # which `auto-circuit` names, and torch has since hidden
    # Its mask learning would ablate with means, and is given the donors as every other method is.
    subnetwork_probing.batch_src_ablations = ablate_with_donors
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
    rankings = {}
    for name, method in methods.items():
        start = time.perf_counter()
        scores = method(model, data, None)
        seconds = time.perf_counter() - start
        ranked = sorted(model.edges, key=lambda edge: -abs(float(edge.prune_score(scores))))[:KEPT]
        edges = [(our_name(edge.src), our_name(edge.dest)) for edge in ranked]
        rankings[name] = {"seconds": seconds, "edges": edges}
    Path(sys.argv[2]).write_text(json.dumps(rankings))


if __name__ == "__main__":
    main()
