"""Maps that compare prompts, against the activations that a cache holds."""

import numpy as np
import oracles
import pytest

import interp
from interp import InterpError

ABA = ["la^li^la", "bo^bu^bo", "ka^mi^ka"]
ABB = ["la^li^li", "bo^bu^bu", "ka^mi^mi"]
LOWER = np.tri(5, dtype=bool)


@pytest.fixture(scope="module")
def caches(dat):
    return {"ABA": dat.run_with_cache(ABA)[1], "ABB": dat.run_with_cache(ABB)[1]}


def relations(dat, texts):
    """Read relation 1 of layer 0 from a run of each text alone, as [prompt, query, key]."""
    values = [dat.run_with_cache(text)[1]["blocks.0.attn.hook_relations"][0, :, :, 1].numpy() for text in texts]
    return np.where(LOWER, values, np.nan)


def test_two_prompts_and_their_difference_are_on_one_scale(dat, caches):
    figure = interp.relation_map(caches, layer=0, relation=1, difference=True, prompt=1)
    aba, abb = relations(dat, [ABA[1], ABB[1]])
    traces = figure.plotly().data
    for trace, expected in zip(traces, (aba, abb, aba - abb), strict=True):
        np.testing.assert_allclose(trace.z, expected, atol=1e-4)
    (scale,) = figure.scales
    assert -scale.low == scale.high == pytest.approx(np.nanmax(np.abs([aba, abb, aba - abb])), abs=1e-4)
    assert [axes.get_title() for axes in figure.matplotlib().axes[:3]] == ["ABA", "ABB", "ABA − ABB"]
    assert [panel.x_ticks[-1] for panel in figure.panels] == ["bo", "bu", "bo/bu"]
    assert figure.note == "layer 0 of dat-tiny; prompt 1 of the batch"
    oracles.assert_legible(figure, "single")


def test_a_mean_is_of_each_transformed_prompt(dat, caches):
    one_by_one = [dat.run_with_cache(text)[1] for text in ABB]
    figure = interp.relation_map(
        caches | {"ABB": one_by_one}, 0, 1, transform="sigmoid", prompt="mean", difference=True
    )
    aba, abb = (np.mean(1 / (1 + np.exp(-relations(dat, texts))), axis=0) for texts in (ABA, ABB))
    for panel, expected in zip(figure.panels, (aba, abb, aba - abb), strict=True):
        np.testing.assert_allclose(panel.values, expected, atol=1e-5)
    assert figure.scales[0].low < 0  # or the difference's negative cells would look like zero
    assert figure.panels[0].x_ticks == ["[A]", "^", "[B]", "^", "[A]"]
    assert figure.panels[1].x_ticks == ["[A]", "^", "[B]", "^", "[B]"]
    assert "mean of 3 prompts each" in figure.note


def test_a_single_cache_shows_its_first_prompt_unless_asked_for_the_mean(dat, caches):
    values = relations(dat, ABA)
    np.testing.assert_allclose(interp.relation_map(caches["ABA"], 0, 1).panels[0].values, values[0], atol=1e-4)
    mean = interp.relation_map(caches["ABA"], 0, 1, prompt="mean", limits=(-50, 50))
    np.testing.assert_allclose(mean.panels[0].values, values.mean(0), atol=1e-4)
    assert mean.scales[0].high == 50


def test_attention_is_compared_in_the_same_way(caches):
    figure = interp.attention_map(caches, 2, prompt="mean", difference=True)
    expected = (caches["ABA"]["pattern", 2] - caches["ABB"]["pattern", 2]).mean(0)[5]
    np.testing.assert_allclose(figure.panels[3 * 5 + 2].values, np.where(LOWER, expected, np.nan), atol=1e-6)
    assert figure.columns == 3


def test_prompts_that_cannot_be_compared_are_refused(dat, early, caches):
    _, longer = dat.run_with_cache("la^li^la\nbo")
    assert len(interp.relation_map({"short": caches["ABA"], "long": longer}, 0, 1).panels) == 2
    for compared, message in (
        (caches["ABA"], "a dictionary of two"),
        ({}, "is empty"),
        ({"a": caches["ABA"], "b": longer}, "a has 5 tokens, and b has 7"),
        ({"a": [caches["ABA"], longer]}, "those of a have 5 to 7 tokens"),
        ({"a": [caches["ABA"], early.run_with_cache(ABA)[1]]}, "A mean is of one model"),
        ({"a": "la^li^la"}, "needs a cache"),
    ):
        with pytest.raises(InterpError, match=message):
            interp.relation_map(compared, 0, 1, prompt="mean", difference=True)
