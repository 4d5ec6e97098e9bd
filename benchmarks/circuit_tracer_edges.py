"""Draw a GPT-2's attribution graph with `circuit-tracer`, in an environment of its own, and so with nothing of interp.

python benchmarks/circuit_tracer_edges.py FOLDER

The folder holds `task.json` and `transcoders.pt`, as `benchmarks/graphs.py` writes them, and gets `graph.pt`.
"""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch
from circuit_tracer import attribute
from circuit_tracer.graph import compute_graph_scores, compute_node_influence, prune_graph
from circuit_tracer.replacement_model.replacement_model_transformerlens import TransformerLensReplacementModel
from circuit_tracer.transcoder.activation_functions import TopK
from circuit_tracer.transcoder.single_layer_transcoder import SingleLayerTranscoder, TranscoderSet
from transformer_lens import HookedTransformerConfig
from transformer_lens.pretrained.weight_conversions import convert_gpt2_weights
from transformers import GPT2LMHeadModel


def load_transcoders(file, k):
    transcoders = {}
    for layer, weights in enumerate(torch.load(file)):
        size, width = weights["W_dec"].shape
        activation = TopK(k) if k else torch.nn.ReLU()
        transcoders[layer] = SingleLayerTranscoder(width, size, activation, layer, device="cpu", dtype=torch.float32)
        transcoders[layer].load_state_dict(weights | {"W_enc": weights["W_enc"].T})
    return TranscoderSet(transcoders, feature_input_hook="mlp.hook_in", feature_output_hook="hook_mlp_out")


def load_model(name, transcoders, bos):
    module = GPT2LMHeadModel.from_pretrained(name)
    shape = module.config
    config = HookedTransformerConfig(
        n_layers=shape.n_layer,
        d_model=shape.n_embd,
        n_ctx=shape.n_positions,
        d_head=shape.n_embd // shape.n_head,
        d_vocab=shape.vocab_size,
        act_fn=shape.activation_function,
        init_weights=False,
        device="cpu",
    )
    model = TransformerLensReplacementModel.from_config(config, transcoders)
    weights = convert_gpt2_weights(module, config)
    renamed = {  # it wraps the MLPs and the unembedding
        name.replace(".mlp.", ".mlp.old_mlp.").replace("unembed.", "unembed.old_unembed."): weight
        for name, weight in weights.items()
    }
    assert not model.load_state_dict(renamed, strict=False).unexpected_keys
    model.tokenizer = SimpleNamespace(
        all_special_ids=[bos], decode=str, vocab_size=shape.vocab_size, padding_side="right"
    )
    return model


def node_names(graph):
    """Name the rows of the graph's matrix as interp names its nodes."""
    positions = range(len(graph.input_tokens))
    features = graph.active_features[graph.selected_features].tolist()
    names = [f"feature:{layer}:{unit}@{position}" for layer, position, unit in features]
    names += [f"error:{layer}@{position}" for layer in range(graph.cfg.n_layers) for position in positions]
    names += [f"token@{position}" for position in positions]
    return names + [f"logit:{target.vocab_idx}" for target in graph.logit_targets]


def main():
    folder = Path(sys.argv[1])
    task = json.loads((folder / "task.json").read_text())
    torch.set_num_threads(task["threads"])
    clock = getattr(time, task["clock"])
    model = load_model(task["model"], load_transcoders(folder / "transcoders.pt", task["k"]), task["ids"][0])
    seconds = {}
    for batch_size in task["batch_sizes"]:
        start = clock()
        graph = attribute(task["ids"], model, batch_size=batch_size, max_feature_nodes=task["features"])
        prune_graph(graph)
        seconds[batch_size] = clock() - start

    logit_weights = torch.zeros(len(graph.adjacency_matrix))
    logit_weights[-len(graph.logit_targets) :] = graph.logit_probabilities / graph.logit_probabilities.sum()
    replacement_score, _ = compute_graph_scores(graph)
    outcome = {
        "seconds": seconds,
        "nodes": node_names(graph),
        "weights": graph.adjacency_matrix,  # [receiver, sender]
        "influence": compute_node_influence(graph.adjacency_matrix, logit_weights) + logit_weights,
        "replacement_score": replacement_score,
    }
    torch.save(outcome, folder / "graph.pt")


if __name__ == "__main__":
    main()
