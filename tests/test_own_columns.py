"""What a user's table holds reaches the result, and a spreadsheet's numbers are not taken for what was typed."""

import pandas as pd
import pytest
import transformers
from test_sweep import RULES

import interp
from interp import InterpError
from interp.edits import Zero

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")

ANALYSES = {
    "behaviour_prompts": interp.evaluate,
    "sweep_data": lambda model, data: interp.sweep(model, [Zero("0.4")], data=data),
    "mediation_pairs": interp.mediate,
    "patching_pairs": lambda model, data: interp.patch(model, site="z", data=data),
    "routing_trials": interp.route,
}
READ_AS_DATA = {"prompt", "recipient", "donor", "correct", "answer", "wrong", "target", "rule", "positions"}


@pytest.mark.parametrize("name", ANALYSES)
def test_a_column_with_one_of_our_names_is_kept(dat, name):
    plain = ANALYSES[name](dat, data=RULES).tables[name]
    taken = {*plain, "pair", "stage", "step", "model", "run", "donor_set", "data_model"}
    taken -= {*READ_AS_DATA, "donor_positions"}
    columns = {column: [f"{column} {row}" for row in range(len(RULES))] for column in taken}
    table = ANALYSES[name](dat, data=RULES.assign(**columns)).tables[name]
    pd.testing.assert_frame_equal(table[list(plain)], plain)
    new_names = {column: f"data_{column}" for column in columns}
    new_names |= {"data_model": "data_model", "model": "data_data_model"}
    assert {column: table[new_name].tolist() for column, new_name in new_names.items()} == columns


def test_a_number_in_a_sheet_is_refused_where_it_could_be_two_heads(dat, tmp_path):
    config = transformers.GPT2Config(vocab_size=len(dat.tokenizer), n_embd=24, n_layer=2, n_head=12)
    model = interp.load(transformers.GPT2LMHeadModel(config).eval(), tokenizer=dat.tokenizer, device="cpu")

    def faithfulness(sender):
        pd.DataFrame({"sender": [sender], "receiver": "logits"}).to_excel(tmp_path / "edges.xlsx", index=False)
        return interp.faithfulness(model, edges=tmp_path / "edges.xlsx", data=RULES).table

    with pytest.raises(InterpError, match=r"row 2: .* could be head 1\.1 or head 1\.10"):
        faithfulness(1.10)
    for sender in ("1.10", "1.1", 1.2, 1.11):
        expected = interp.faithfulness(model, edges=f"{sender}->logits", data=RULES).table
        pd.testing.assert_frame_equal(faithfulness(sender), expected)
