"""Score a bigram model on the test text of `dat-text` and `transformer-text`: python models/english_bigram.py

The model is Kneser and Ney's, in the interpolated form of Chen and Goodman (1999). It is counted on the same training
tokens, and scored on the same test tokens, as the two networks.
"""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from interp.training.corpus import open_corpus
from interp.training.recipe import Recipe

DISCOUNT = 0.75  # the customary value


def bigram_probabilities(tokens: NDArray, vocabulary: int) -> NDArray:
    """Return the probability of each token after each token, [previous, next]."""
    counts = np.zeros((vocabulary, vocabulary))
    np.add.at(counts, (tokens[:-1], tokens[1:]), 1)
    discounted = np.maximum(counts - DISCOUNT, 0) / np.maximum(counts.sum(1, keepdims=True), 1)
    left_over = 1 - discounted.sum(1, keepdims=True)
    contexts = (counts > 0).sum(0) + 1  # with one added, so that no token is impossible
    return discounted + left_over * contexts / contexts.sum()


def main() -> None:
    source = Recipe.read(Path(__file__).with_name("dat-text.toml")).data
    corpus = open_corpus(source)
    probabilities = bigram_probabilities(corpus.training, len(corpus.tokenizer))
    _, test = np.array_split(corpus.held_out, 2)
    n_scored = (len(test) - 1) // source.length * source.length  # the networks score only whole windows
    losses = -np.log(probabilities[test[:n_scored], test[1 : n_scored + 1]])
    print(f"The perplexity is {np.exp(losses.mean()):.1f}, on {n_scored:,} tokens.")


if __name__ == "__main__":
    main()
