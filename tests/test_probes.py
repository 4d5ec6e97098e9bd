"""Probes of users' labels, against scikit-learn, plain hooks, and labels whose answer is known."""

import itertools

import numpy as np
import oracles
import pandas as pd
import pytest
import torch
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.testing import assert_close

import interp
from interp import InterpError, stats
from interp.analyses.readouts.ridge import FOLDS, PENALTIES, Components, cross_validate, fit_ridges, left_out_errors
from interp.edits import Add, At, Project
from interp.stats.folds import cross_validated

WORDS = "la li lo lu bo bu ka mi di do fa fi".split()
FINAL = At("resid_post", positions="final")
HEADS = At("z", positions="final")


def rule_rows(n_sets=30, seed=0):
    """Make a pair of prompts in each set, one for each rule. The label says whether the rule is ABA."""
    rng = np.random.default_rng(seed)
    rows = []
    for number in range(n_sets):
        a, b, c, d = rng.choice(WORDS, 4, replace=False)
        for third, answer, other in ((a, c, d), (b, d, c)):
            prompt = f"{a}^{b}^{third}\n{c}^{d}^"
            row = {"prompt": prompt, "label": third == a, "correct": answer, "wrong": other, "set": f"s{number}"}
            rows.append(row | {"at_first": 0, "at_third": 4, "span_example": "0,1,2,3,4"})
    return pd.DataFrame(rows)


ROWS = rule_rows()


def cached(model, rows, site, layer):
    return model.run_with_cache(rows.prompt.tolist())[1][site, layer].detach().double().numpy()


# The regression


@pytest.mark.parametrize(("n_rows", "n_features", "n_clusters"), [(40, 6, 12), (20, 50, 7), (60, 3, 4)])
def test_the_closed_form_is_what_leaving_each_cluster_out_gives(n_rows, n_features, n_clusters):
    rng = np.random.default_rng(n_rows)
    features = StandardScaler().fit_transform(rng.normal(size=(n_rows, n_features)))
    clusters = rng.integers(n_clusters, size=n_rows)
    targets = [features[:, :2] + rng.normal(size=(n_rows, 2)) + 3, rng.normal(size=(n_rows, 1))]

    def by_refitting(penalty, target):
        predicted = cross_val_predict(Ridge(penalty), features, target, groups=clusters, cv=LeaveOneGroupOut())
        return np.square(predicted.reshape(target.shape) - target).sum()

    expected = [[by_refitting(penalty, target) for target in targets] for penalty in PENALTIES]
    np.testing.assert_allclose(left_out_errors(Components.of(features), targets, clusters), expected, rtol=1e-8)


@pytest.mark.parametrize(("n_rows", "n_features"), [(200, 30), (40, 3000)])
def test_the_regression_is_that_of_scikit_learn(n_rows, n_features):
    rng = np.random.default_rng(n_rows)
    features = rng.normal(size=(n_rows, 4)) @ rng.normal(size=(4, n_features)) + 5
    features += 0.01 * rng.normal(size=features.shape)
    target = features[:, :2] + 3
    (fitted,) = fit_ridges(features, [target], np.arange(n_rows))
    expected = make_pipeline(StandardScaler(), Ridge(fitted.penalty)).fit(features, target)
    unseen = rng.normal(size=(10, n_features))
    np.testing.assert_allclose(fitted.predict(unseen), expected.predict(unseen), atol=1e-6)


def test_near_copies_in_a_cluster_do_not_lower_the_penalty():
    rng = np.random.default_rng(0)
    clusters = np.repeat(np.arange(40), 4)
    features = rng.normal(size=(40, 60))[clusters] + 0.01 * rng.normal(size=(160, 60))
    noise = rng.normal(size=(40, 1))[clusters]
    assert fit_ridges(features, [noise], np.arange(160))[0].penalty <= 1
    assert fit_ridges(features, [noise], clusters)[0].penalty >= 1000


@pytest.mark.slow
def test_on_random_labels_the_interval_holds_chance_and_an_uncorrected_one_does_not():
    rng = np.random.default_rng(0)
    rows = np.arange(100)
    labels = rows % 2
    folds = [rows // 2 % FOLDS == fold for fold in range(FOLDS)]
    hits = []
    for _ in range(300):
        (outputs,) = cross_validate(rng.normal(size=(100, 40)), [np.eye(2)[labels]], rows, folds)
        hits.append(outputs.argmax(1) == labels)

    def misses(accuracy):
        low, high = accuracy.interval()
        return np.mean((low > 0.5) | (high < 0.5))

    accuracy = stats.proportion(np.transpose(hits), rows)
    assert misses(cross_validated(accuracy, FOLDS)) < 0.05 < misses(accuracy)


# The probe


@pytest.fixture(scope="module")
def probed(dat):
    return interp.probe(dat, HEADS, data=ROWS)


def test_a_probe_finds_the_rule_where_the_model_has_it_and_its_control_does_not(probed):
    table = probed.table
    assert table.layer.tolist() == [0, 1, 2]
    assert (table.n.tolist(), table.clusters.tolist(), table.majority.tolist()) == ([60] * 3, [30] * 3, [0.5] * 3)
    assert table.accuracy_low[0] < 0.5 < 0.65 < table.accuracy_low[2]
    assert ((table.shuffled_low < 0.5) & (table.shuffled_high > 0.5)).all()
    assert "from False to True" in repr(probed)
    oracles.assert_legible(probed.figure(), "single")


def test_the_order_of_the_rows_changes_nothing(dat, probed):
    reordered = interp.probe(dat, HEADS, data=ROWS.sample(frac=1, random_state=0))
    pd.testing.assert_frame_equal(reordered.table, probed.table)


def test_a_test_table_is_scored_as_scikit_learn_scores_it(dat):
    test = rule_rows(15, seed=1).drop(columns="set")
    place = At("mlp_out", 0, positions="final")
    result = interp.probe(dat, place, data=ROWS, test=test)
    classifier = make_pipeline(StandardScaler(), RidgeClassifier(result.table.penalty[0]))
    classifier.fit(cached(dat, ROWS, "mlp_out", 0)[:, -1], ROWS.label)
    predicted = classifier.predict(cached(dat, test, "mlp_out", 0)[:, -1])
    assert result.tables["probe_prompts"].predicted.tolist() == list(map(str, predicted))
    assert result.table.accuracy[0] == (predicted == test.label).mean()
    weights = torch.tensor(classifier[1].coef_.ravel() / classifier[0].scale_).float()
    assert torch.cosine_similarity(result.directions[0], weights, dim=0) > 0.9999


def leaky_rows():
    """Give each pair of words a random label, in four prompts that begin with those words."""
    rng = np.random.default_rng(0)
    pairs = rng.permutation(list(itertools.permutations(WORDS, 2)))[:40]
    rows = []
    for number, (a, b) in enumerate(pairs):
        rows += [{"prompt": f"{a}^{b}^{last}", "label": number % 2, "set": number} for last in WORDS[:4]]
    return pd.DataFrame(rows)


def test_labels_that_only_clusters_give_away_are_not_found(dat):
    rows = leaky_rows()
    place = At("post", 1, positions=[2, "final"])
    leaked = interp.probe(dat, At("post", 1, positions="all"), data=rows.drop(columns="set")).table
    assert leaked.accuracy_low[0] > 0.6, "or this test could not fail"
    for table in (
        interp.probe(dat, At("post", 1, positions="all"), data=rows).table,
        interp.probe(dat, At("post", 1, positions=2), data=rows.drop(columns="set")).table,  # by the shared beginning
        interp.probe(dat, place, data=rows.iloc[::2], test=rows.iloc[1::2]).table,  # by the sets of both tables
    ):
        assert table.clusters[0] == 40
        assert table.accuracy_low[0] < 0.5 < table.accuracy_high[0]


def test_a_prompt_that_two_sets_share_joins_them(dat):
    repeated = pd.concat([ROWS, ROWS.assign(set=ROWS["set"] + " again")], ignore_index=True)
    assert interp.probe(dat, "resid_post:0@final", data=repeated).table.clusters[0] == 30


def test_numbers_get_r_squared_and_the_direction_of_one_unit_more(dat):
    stream = cached(dat, ROWS, "resid_post", 0)[:, -1]
    amounts = stream[:, :8].sum(1)
    rows = ROWS.assign(amount=amounts, noise=np.random.default_rng(0).normal(size=len(ROWS)))
    result = interp.probe(dat, "resid_post:0@final", data=rows, label="amount")
    predicted = result.tables["probe_prompts"].predicted
    assert result.table.r2[0] == pytest.approx(1 - np.square(predicted - amounts).mean() / amounts.var())
    assert result.table.r2_low[0] > 0.8 > 0.2 > result.table.shuffled[0]
    assert_close(result.mean_differences[0], torch.tensor(np.polyfit(amounts, stream, 1)[0]).float(), atol=1e-4, rtol=0)
    assert interp.probe(dat, "resid_post:0@final", data=rows, label="noise").table.r2_low[0] < 0
    oracles.assert_legible(result.figure(), "single")


def test_a_few_whole_numbers_are_classes_unless_kind_says_otherwise(dat):
    rows = ROWS.assign(target=np.tile([10, 2, 2, 1], 15))
    classes = interp.probe(dat, "resid_post:0@final", data=rows.drop(columns="wrong"), label="target")
    assert classes.table.majority[0] == 0.5
    assert classes.tables["probe_directions"].towards.unique().tolist() == ["2", "10"]
    assert classes.directions[0].shape == (2, 64)
    assert "r2" in interp.probe(dat, "resid_post:0@final", data=ROWS.assign(label=rows.target), kind="numbers").table


def test_directions_go_into_edits_and_are_saved(dat, tmp_path):
    interp.probe(dat, FINAL, data=ROWS, out=tmp_path)
    saved = interp.open_run(tmp_path)
    stream = torch.tensor(cached(dat, ROWS, "resid_post", 1)[:, -1]).float()
    is_aba = torch.tensor(ROWS.label.to_numpy())
    difference = stream[is_aba].mean(0) - stream[~is_aba].mean(0)
    direction = saved.directions[1]
    assert_close(saved.mean_differences[1], difference, atol=1e-4, rtol=0)
    assert float(direction @ (difference - direction)) == pytest.approx(0, abs=1e-3 * float(direction @ direction))

    place = At("resid_post", 1, positions="final")
    edits = {"add": Add(place, saved.mean_differences[1]), "project": Project(place, direction)}
    effects = interp.sweep(dat, edits, data=ROWS[~ROWS.label]).table.set_index("variant")
    assert effects.effect_high["add"] < 0  # the prompts follow ABB, and are pushed to ABA
    projected = interp.activations(dat, place, data=ROWS, edits=edits["project"])[:, 0, 0]
    assert (projected @ direction).abs().max() < 1e-3 * direction.norm()


def test_units_and_positions_are_side_by_side_and_a_span_is_averaged(dat):
    place = At("z", 0, [1, 5], positions=["example", "final"])
    result = interp.probe(dat, place, data=ROWS)
    z = torch.tensor(cached(dat, ROWS, "z", 0)[:, :, [1, 5]]).float()
    features = torch.stack([z[:, :5].mean(1), z[:, -1]], dim=1)
    expected = features[0::2].mean(0) - features[1::2].mean(0)
    assert_close(result.mean_differences[0], expected[None], atol=1e-5, rtol=0)


def test_relations_stand_beside_streams_and_attention_scores(dat):
    pair = {"layer": 0, "positions": "third", "keys": "first"}
    places = [At("relations", **pair), At("attn_scores", **pair), At("resid_pre", 0, positions=["third", "first"])]
    with pytest.warns(interp.InterpWarning, match="transformer-tiny: it has no relations"):
        result = interp.probe([dat, "transformer-tiny"], places, data=rule_rows(60))
    table = result.table.set_index(["model", "probed"])
    assert len(table) == 5
    assert table.accuracy_low["dat-tiny", "relations at third, keys first"] > 0.8
    assert table.accuracy_low["dat-tiny", "resid_pre at third,first"] < 0.5  # sameness is not linear in two tokens
    relations = cached(dat, rule_rows(60), "relations", 0)[:, 4, 0]
    expected = torch.tensor(relations[0::2].mean(0) - relations[1::2].mean(0)).float()
    difference = result.mean_differences["dat-tiny", "relations at third, keys first", 0]
    assert_close(difference[0, 0, :, 0], expected, atol=1e-4, rtol=1e-4)


def test_a_store_gives_what_the_model_gives_without_running_it(dat, tmp_path, monkeypatch):
    places = [At("resid_post", positions=["example", "final"]), At("relations", 0, positions="example", keys="1,2")]
    expected = interp.probe(dat, places, data=ROWS)
    store = interp.harvest(dat, [At("resid_post"), At("relations", 0)], text=ROWS, out=tmp_path / "store")
    monkeypatch.setattr("interp.engine.core.Engine.run_batches", None)
    for data in (store, tmp_path / "store"):
        result = interp.probe(dat, places, data=data)
        pd.testing.assert_frame_equal(result.table, expected.table)
        assert_close(result.mean_differences, expected.mean_differences, atol=1e-4, rtol=1e-4)
    with pytest.raises(InterpError, match="other weights"):
        interp.probe("dat-tiny-early", FINAL, data=store)
    with pytest.raises(InterpError, match="does not hold"):
        interp.probe(dat, "mlp_out:0@final", data=store)


def test_a_grid_keeps_each_cells_directions_apart(dat):
    rows = ROWS.assign(flipped=~ROWS.label)
    directions = interp.probe(dat, "z:2:0@final", data=rows, vary={"label": ["label", "flipped"]}).directions
    assert_close(directions["flipped", 2], -directions["label", 2])


def test_a_changed_test_file_is_another_run(dat, tmp_path):
    test = tmp_path / "test.csv"
    arguments = {"at": "z:2@final", "data": ROWS, "test": str(test), "out": tmp_path / "run"}
    ROWS.to_csv(test, index=False)
    assert interp.probe(dat, **arguments).table.accuracy[0] > 0.9
    ROWS.assign(label=~ROWS.label).to_csv(test, index=False)
    with pytest.raises(InterpError, match="different run"):
        interp.probe(dat, **arguments)
    assert interp.probe(dat, **arguments, overwrite=True).table.accuracy[0] < 0.1


def test_the_command_prints_every_layer(command):
    ROWS.to_csv("rows.csv", index=False)
    status, printed = command("probe", "--model", "dat-tiny", "--at", "resid_post@final", "--data", "rows.csv")
    assert status == 0
    assert "majority" in printed.out


def with_label(row, label):
    labels = ROWS.label.astype(int).astype(object)
    labels[row] = label
    return ROWS.assign(label=labels)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": with_label(7, None)}, "row 7: the label is missing"),
        ({"data": with_label(7, "N/A")}, "row 7: the label is missing"),
        ({"data": with_label(7, "maybe")}, "at least 5 clusters, and 'maybe' has 1"),
        ({"data": with_label(7, "maybe"), "kind": "numbers"}, "row 7: the label 'maybe' is not a finite number"),
        ({"data": ROWS.assign(label=["#DIV/0!", *range(59)])}, "row 0: the label '#DIV/0!' is not a finite number"),
        ({"data": ROWS.assign(label="yes")}, "Every row has the label 'yes'"),
        ({"data": ROWS.assign(label=["Yes", "yes"] * 30)}, "'yes' is nearly 'Yes'"),
        ({"data": ROWS, "label": "lable"}, "no column 'lable'. Did you mean 'label'"),
        ({"data": ROWS, "label": "set"}, "cannot be the label too"),
        ({"data": ROWS.prompt.tolist()}, "a list of texts has none"),
        ({"data": ROWS, "test": ROWS.assign(label="maybe")}, "the class 'maybe', which the probe was not trained on"),
        ({"data": ROWS, "at": At("relations", 0, positions="third")}, "a probe needs both"),
        ({"data": ROWS, "at": At("relations", 0, positions="first", keys="third")}, "comes after its query"),
        ({"data": ROWS, "at": [FINAL, "resid_post:1@final"]}, "one place twice"),
        ({"data": ROWS, "at": None}, "data has no effect without at"),
        ({"data": ROWS, "positions": 2}, "positions has no effect when at is given"),
        ({"label": "colour"}, "label has no effect without data"),
    ],
)
def test_a_mistake_is_named_before_any_work(dat, monkeypatch, arguments, message):
    monkeypatch.setattr("interp.engine.core.Engine.run_batches", None)
    with pytest.raises(InterpError, match=message):
        interp.probe(dat, **{"at": FINAL} | arguments)
