"""A patch at a named position reads the place that the table names in the donor, or is refused."""

import pandas as pd
import pytest
import torch
from test_wording import tiny_model

import interp
from interp import InterpError
from interp.edits import At, Mean, Patch, Zero

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")

ROW = {"prompt": "The city of Paris is in the", "at_entity": "Paris", "correct": " France", "wrong": " Rome"}
UNRELATED = "The we all flew to Rio by"  # as many tokens as the prompt
LONGER = "The night we all flew to Rio by night"
PATCH = Patch(At("resid_pre", 1, positions="entity"))


@pytest.fixture(scope="module")
def model():
    return tiny_model()[1]


def margin_by_hook(prompt, here, donor=None, there=None):
    """Return the margin, with the donor's input to layer 1 at `there` in place of the prompt's at `here`."""
    original, model = tiny_model()
    encode = model.tokenizer.encode

    def patch(_, inputs):
        inputs[0][0, here] = donated

    if donor:
        donated = original(torch.tensor([encode(donor)]), output_hidden_states=True).hidden_states[1][0, there]
        handle = original.transformer.h[1].register_forward_pre_hook(patch)
    logits = original(torch.tensor([encode(prompt)])).logits[0, -1]
    if donor:
        handle.remove()
    return pytest.approx(float(logits[encode(" France")] - logits[encode(" Rome")]), abs=1e-4)


def patched(model, rows, edit=PATCH, **options):
    table = interp.sweep(model, {"patch": edit}, data=rows, **options).tables["sweep_prompts"]
    return table.query("variant == 'patch'").value.tolist()


def test_each_donor_is_read_at_its_own_place(model):
    rows = [
        ROW | {"donor": UNRELATED, "donor_at_entity": "Rio"},
        ROW | {"donor": LONGER, "donor_at_entity": "Rio"},
        ROW | {"donor": "The Rio", "donor_at_entity": "[-1]"},
        ROW | {"donor": "The city of Rome is in Paris", "donor_at_entity": ""},
    ]
    expected = [margin_by_hook(ROW["prompt"], 3, row["donor"], at) for row, at in zip(rows, [5, 6, 1, 3], strict=True)]
    assert patched(model, rows) == expected
    assert "the donor's entity [' Rio']" in interp.sweep(model, [PATCH], data=rows).reading[0]


def test_spans_are_patched_token_by_token_and_must_be_equally_long(model):
    row = ROW | {"span_place": "of Paris", "donor": LONGER, "donor_span_place": "to Rio"}
    edit = Patch(At("resid_pre", 1, positions="place"))
    assert patched(model, [row], edit) == [margin_by_hook(ROW["prompt"], [2, 3], LONGER, [5, 6])]
    with pytest.raises(InterpError, match="unequal numbers of positions"):
        patched(model, [row | {"donor_span_place": "Rio"}], edit)


def test_a_mean_is_of_the_donors_at_their_own_places(model):
    row = ROW | {"donor": LONGER, "donor_at_entity": "Rio"}
    assert patched(model, [row], Mean(PATCH.at)) == [margin_by_hook(ROW["prompt"], 3, LONGER, 6)]


@pytest.mark.parametrize("method", ["exact", "gradient"])
def test_what_follows_the_place_in_a_donor_changes_no_effect(model, method):
    def effects(donor):
        rows = [ROW | {"donor": donor, "donor_at_entity": "Rio"}]
        return interp.mediate(model, data=rows, positions="entity", method=method).table.effect.tolist()

    assert max(map(abs, effects(UNRELATED))) > 0.01
    assert effects(UNRELATED + " night and night") == pytest.approx(effects(UNRELATED), abs=1e-4)


@pytest.mark.parametrize("edit", [PATCH, Mean(PATCH.at)])
@pytest.mark.parametrize(
    ("donor", "reason"),
    [(UNRELATED, "only 1 of their 7 tokens agree"), (f"{LONGER} to Paris", "has 7 tokens and the donor 11")],
)
def test_without_its_column_an_unlike_donor_is_refused(model, edit, donor, reason):
    rows = [ROW | {"donor": "The city of Rome is in the"}, ROW | {"donor": donor}]
    with pytest.raises(InterpError, match=f"Row 1 .*{reason}.* donor_at_entity"):
        patched(model, rows, edit)


def test_a_donor_that_is_not_read_at_the_position_needs_none(model):
    rows = [ROW | {"donor": UNRELATED}]
    assert patched(model, rows, Zero(PATCH.at)) == patched(model, [ROW], Zero(PATCH.at))
    at_the_end = Patch(At("resid_pre", 1, positions="final"))
    assert patched(model, rows, at_the_end) == [margin_by_hook(ROW["prompt"], -1, UNRELATED, -1)]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"donor_at_entiy": "Rio"}, "Did you mean 'entity'"),
        ({"donor_at_entity": "Paris"}, "nor a part of the donor's text"),
        ({"corrupted_at_entity": "Rio"}, "'corrupted_at_entity' may be meant"),
        ({"donor_at_entity": "Rio", "donor_span_entity": "Rio"}, "already names positions"),
    ],
)
def test_a_donors_column_that_says_nothing_clear_is_refused(model, columns, message):
    with pytest.raises(InterpError, match=message):
        patched(model, [ROW | {"donor": LONGER} | columns])


def test_a_position_that_only_the_donor_has_can_be_a_source_and_nothing_else(model):
    rows = [ROW | {"donor": LONGER, "donor_at_city": "Rio"}]
    city = At("resid_pre", 1, positions="city")
    as_one_name = patched(model, [ROW | {"donor": LONGER, "donor_at_entity": "Rio"}])
    assert patched(model, rows, Patch(PATCH.at, source=At(PATCH.at.site, positions="city"))) == as_one_name
    with pytest.raises(InterpError, match="Add the column at_city"):
        patched(model, rows, Zero(city))


def test_a_mean_is_refused_if_only_some_rows_have_a_donor(model):
    rows = pd.DataFrame([ROW | {"donor": ""}, ROW | {"prompt": "The Paris is", "donor": LONGER}])
    with pytest.raises(InterpError, match="row 0 has no donor, where 1 of 2 rows have one"):
        patched(model, rows, Mean(At("z", 0, 0, "final")))
    for mode in ("mean", "resample"):
        with pytest.raises(InterpError, match="row 0 has no donor"):
            interp.intervene(model, data=rows, heads="0.0", mode=mode)
    assert len(patched(model, rows, Zero("0.0"))) == 2


def test_saved_pairs_keep_their_donors_places(model, tmp_path):
    rows = [ROW | {"donor": donor, "donor_at_entity": "Rio"} for donor in (UNRELATED, LONGER)]
    first = interp.mediate(model, data=rows, positions="entity", out=tmp_path).table
    again = interp.mediate(model, data=tmp_path / "mediation_pairs.csv").table
    assert again.effect.tolist() == pytest.approx(first.effect.tolist(), abs=1e-4)
