"""On a model whose mechanism is known, each instrument finds that mechanism and nothing else."""

import handmade
import pytest
import simulated
from handmade import ABSTRACTION, INDUCTION, RETRIEVAL, SHOTS

import interp
from interp import Head
from interp.studies.identity_rules import claims

pytestmark = pytest.mark.filterwarnings("ignore:.*matched control sets exist")
DISTRACTING = [0, 1, 2]
MUTE = [3, 4, 5]


@pytest.fixture(scope="module")
def sound():
    return handmade.build()


@pytest.fixture(scope="module")
def faulty():
    return handmade.build(DISTRACTING, MUTE)


def heads(rows):
    return [Head(*pair) for pair in rows[["layer", "head"]].to_numpy().tolist()]


def strongest(table, column):
    return heads(table.nlargest(1, column))[0]


def test_mediation_finds_the_three_heads_and_no_other_that_matters(sound):
    assert interp.evaluate(sound, shots=SHOTS, prompts=50).table.accuracy.min() == 1
    table = interp.mediate(sound, shots=SHOTS).table
    matters = table.effect_normalised.abs() > 0.05  # a head of noise can have a tiny effect that is steady, and so real
    flagged = {stage: heads(rows) for stage, rows in table[matters].groupby("stage")}
    assert flagged == {"abstraction": [ABSTRACTION], "induction": [INDUCTION], "retrieval": [RETRIEVAL]}
    assert table[matters].significant.all()
    assert table[matters].effect_normalised.to_numpy() == pytest.approx(1, abs=0.05)
    assert table[~matters].effect.abs().max() > 1e-3, "the other heads are not silent"


@pytest.mark.parametrize(
    ("build", "expected", "roles"),
    [
        (handmade.build, [ABSTRACTION, INDUCTION, RETRIEVAL], ["item 3", "separator 2", "final"]),
        (handmade.build_moved, list(handmade.MOVED.values()), ["newline", "item 1", "final"]),
    ],
)
def test_locate_finds_the_three_heads_wherever_they_are_and_no_others(build, expected, roles):
    tables = interp.locate(build(), shots=SHOTS, pairs=16).tables
    significant = tables["stages"].query("significant")
    assert list(significant.stage) == ["abstraction", "induction", "retrieval"]
    assert heads(significant) == expected
    assert significant.effect_normalised.to_numpy() == pytest.approx(1, abs=0.1)
    assert tables["stages"].query("not significant").effect_normalised.abs().max() < 0.05
    carrying = tables["stages_roles"].query("rule == 'all' and role != 'all' and abs(effect_normalised) > 0.05")
    assert list(carrying.role) == roles
    assert list(carrying.layer) == [head.layer for head in expected]


def test_fixed_positions_miss_the_moved_stages():
    table = interp.mediate(handmade.build_moved(), stage=["abstraction", "induction"], shots=SHOTS, pairs=16).table
    assert table.effect_normalised.abs().max() < 0.05


@pytest.mark.parametrize(("fault", "expected"), [("distracting", "contradicted"), ("mute", "supported")])
def test_claim_4_follows_the_planted_fault(fault, expected):
    model = handmade.build(**{fault: range(6)})
    trials = interp.route(model, shots=SHOTS).tables["routing_trials"]
    assert simulated.verdict(claims.attends_right_predicts_wrong("", trials)) == expected


def test_a_head_that_suppresses_what_it_attends_to_is_not_positive_routing():
    model = handmade.build()
    stream = model.blocks[2].attn.sensory
    for weight in (stream.q.weight.data, stream.k.weight.data, stream.v.weight.data):
        weight[40:80] = weight[:40]  # head 2.1 becomes a copy of the retrieval head, ...
    stream.out.weight.data[:, 40:80] = -0.3 * stream.out.weight.data[:, :40]  # ... with a weaker, opposite output
    table = interp.route(model, shots=SHOTS, prompts=20, top=12).table.query("rule == 'all' and routing > 0.5")
    assert table.copying_strength.tolist() == pytest.approx([10, -3], abs=0.01)
    assert table.positive_routing.tolist() == [True, False]


def test_signatures_tell_the_three_kinds_apart(sound):
    result = interp.signatures(sound, shots=SHOTS, prompts=20, pairs=16)
    table = result.table
    by_attention = [strongest(table, f"attention_{stage}") for stage in ("abstraction", "induction", "retrieval")]
    assert by_attention == [ABSTRACTION, INDUCTION, RETRIEVAL]
    by_head = table.set_index(["layer", "head"])
    assert by_head.rsa_variable[INDUCTION] > 0.95 > 0.1 > abs(by_head.rsa_token[INDUCTION])
    assert by_head.rsa_token[RETRIEVAL] > 0.95 > 0.1 > abs(by_head.rsa_variable[RETRIEVAL])
    assert strongest(table, "function_vector") == INDUCTION
    queries = result.tables["signatures_similarity"].query("site == 'q'").set_index(["layer", "head"])
    assert queries.rsa_variable[RETRIEVAL] > 0.95
    assert queries.rsa_variable.isna()[ABSTRACTION], "its query is the same in every prompt"
    rivals = result.tables["signatures_rivals"].set_index("score").r
    assert rivals["function_vector"] > 0.5 > rivals["prefix_matching"]
    ablated = result.tables["cumulative"].query("rule == 'all' and size == 1")
    assert ablated.query("order == 'top'").accuracy.max() < 0.7
    assert ablated.query("order == 'lowest'").accuracy.min() > 0.99
    assert set(result.figures) == {"signatures", "similarity", "mediation", "cumulative", "rivals"}
    quick = interp.signatures(sound, shots=SHOTS, prompts=3, pairs=4, method="gradient", draws=2).tables
    assert set(quick["mediation"].method) == {"gradient"}
    assert quick["cumulative"].draw.max() == 1


def test_patches_and_paths_trace_the_circuit(sound):
    def carriers(analysis, columns=("layer", "head"), **options):
        table = analysis(sound, shots=SHOTS, pairs=16, **options).table
        carrying = table[table.effect_normalised > 0.3]
        return carrying[list(columns)].to_numpy().tolist()

    # Each of two examples carries half of the rule into layer 1; from there it is at the final position.
    # The query's items, at 12 and 14, differ in the donor too.
    cells = carriers(interp.patch, ("layer", "position"))
    rule_cells = [[layer, position] for layer, position in cells if layer != 0 and position not in (12, 14)]
    assert rule_cells == [[1, 4], [1, 10], [2, 15]]
    assert carriers(interp.patch, site="q") == carriers(interp.patch, site="pattern") == [list(RETRIEVAL)]
    assert carriers(interp.patch, site="v", positions="third_items") == [list(INDUCTION)]
    assert carriers(interp.paths, receivers=[RETRIEVAL]) == [list(INDUCTION)]
    assert carriers(interp.paths, receivers=[INDUCTION], site="v") == [list(ABSTRACTION)]
    assert carriers(interp.paths, receivers=[RETRIEVAL], site="v") == carriers(interp.paths) == []
    assert carriers(interp.paths, stage="retrieval") == [list(RETRIEVAL)]


def test_a_rule_that_is_cut_off_from_the_output_is_represented_and_not_used(sound):
    def by_layer(result, variable):
        rows = result.table.query("rule == 'all' and variable == @variable")
        accuracies = rows.pivot(index="layer", columns="measure", values="accuracy")
        causal = result.tables["probes_causal"].query("variable == @variable")
        return accuracies, causal.effect_normalised.to_numpy()

    result = interp.probe(sound, shots=SHOTS, prompts=150, pairs=16)
    rule, rule_used = by_layer(result, "rule")
    answer, answer_used = by_layer(result, "answer")
    assert rule.probe[1] == answer.probe[2] == answer.logit_lens[2] == 1
    assert max(answer.logit_lens[1], rule.shuffled.max(), answer.shuffled.max()) < 0.62
    assert list(rule_used) == pytest.approx([0, 1, 0], abs=0.05)
    assert list(answer_used) == pytest.approx([0, 0, 1], abs=0.05)

    deaf = handmade.build()
    deaf.blocks[2].attn.sensory.q.weight.data[:2] = 0
    probes = interp.probe(deaf, shots=SHOTS, prompts=50, pairs=0).table
    assert probes.query("variable == 'rule' and measure == 'probe' and layer == 1").accuracy.min() == 1
    with pytest.warns(interp.InterpWarning, match="not normalised"):
        assert interp.mediate(deaf, stage="induction", shots=SHOTS, unfiltered=True).table.effect.abs().max() < 0.1


def test_routing_and_rescue_find_each_planted_fault(faulty):
    ids = faulty.tokenizer.convert_tokens_to_ids
    routed = interp.route(faulty, shots=SHOTS, top=1).tables
    assert heads(routed["routing"].query("rule == 'all' and positive_routing")) == [RETRIEVAL]
    trials = routed["routing_trials"]
    misled = trials.wrong.map(ids).isin(DISTRACTING) & ~trials.correct.map(ids).isin(DISTRACTING)
    unsent = trials.correct.map(ids).isin(MUTE)
    assert list(trials.outcome != "correct") == list(misled | unsent)
    assert list(trials.summed_routing < 0) == list(misled)

    result = interp.rescue(faulty, shots=SHOTS, top=1)
    errors = result.tables["rescue_errors"]
    assert list(errors.trial) == list(trials.trial[misled | unsent])
    expected = ["sent nothing usable" if is_mute else "looked in the wrong place" for is_mute in unsent[errors.trial]]
    assert list(errors.diagnosis) == expected
    assert min(errors.diagnosis.value_counts()) > 20
    forced = result.table.query("rule == 'all' and method == 'attention'").groupby("condition")["count"].max()
    assert forced["target"] == (misled & ~unsent).sum()
    assert max(forced["control"], forced["wrong_source"]) <= 2


def test_steering_repairs_a_rule_that_is_too_weak_and_random_directions_do_not():
    model = handmade.build()
    query_weight = model.blocks[2].attn.sensory.q.weight.data
    query_weight[0, handmade.ONE] = 4  # a bias toward the first item, stronger than the rule
    result = interp.rescue(model, heads=[RETRIEVAL], shots=SHOTS, prompts=30)
    assert set(result.tables["rescue_errors"].rule) == {"ABB"}
    steering = result.tables["rescue_tests"].query("rule == 'all' and method == 'steering'")
    assert list(steering.beyond_controls) == pytest.approx([0, 1, 0], abs=0.1)
    assert list(steering.p_rank_highest <= 0.1) == [False, True, False]
