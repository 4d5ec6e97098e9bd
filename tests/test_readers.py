"""A table as people really save it gives what a clean one gives, or is refused with its row, column and cause."""

import contextlib
import csv
import datetime
import io
import itertools
import json
import re

import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import interp
from interp import InterpError, InterpWarning
from interp.data.prompts import Prompt, parse_positions
from interp.data.tables import read_table
from interp.io.files import read_toml
from interp.io.records import read_records
from interp.io.rows import Columns
from interp.models.heads import format_heads, parse_heads

COLUMNS = ("prompt", "correct", "wrong")
ROWS = [['x,\ny; "café"', " NA", "007"], ["null", "NA", "=1"]]
RECORDS = [dict(zip(COLUMNS, row, strict=True)) for row in ROWS]
FRAME = pd.DataFrame(RECORDS)
MESSY = [
    ["My prompts"],
    [],
    [" Prompt ", "id", "CORRECT", "wrong\xa0", ""],
    [ROWS[0][0], "1", *ROWS[0][1:], ""],
    ["", "", "", "", ""],
    [ROWS[1][0], "2", *ROWS[1][1:], ""],
]
PROPERTY = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def delimited(rows, delimiter=",", ending="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue().replace("\n", ending)


def workbook(*sheets, formulas=False, number_format=None):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
        for cell in itertools.chain.from_iterable(sheet.rows):
            if cell.data_type == "f" and not formulas:
                cell.data_type = "s"
            if number_format:
                cell.number_format = number_format
    content = io.BytesIO()
    book.save(content)
    return content.getvalue()


def read(folder, content, name="file.txt", columns=COLUMNS):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return [record.values for record in read_records(folder / name, Columns(tuple(columns)))]


SAVED = {
    "clean": delimited([COLUMNS, *ROWS]),
    "semicolons, mark, CRLF": delimited(MESSY, ";", "\r\n").encode("utf-8-sig"),
    "old Mac line ends": delimited(MESSY, ",", "\r"),
    "sep line": "sep=|\n" + delimited(MESSY, "|"),
    "UTF-16": delimited(MESSY, "\t").encode("utf-16"),
    "UTF-16, unmarked": delimited(MESSY, "\t").encode("utf-16-be"),
    "joined files": delimited([COLUMNS, ROWS[0], COLUMNS, ROWS[1]]),
    "JSON Lines": "\n\n".join(json.dumps(row | {"more": [1]}) for row in RECORDS),
    "JSON, fenced": f"```json\n{json.dumps(RECORDS, indent=2)}\n```\n",
    "JSON, wrapped": json.dumps({"about": {"by": "me"}, "tags": ["a"], "rows": RECORDS}).encode("utf-16"),
    "JSON, lists": json.dumps(FRAME.to_dict("list")),
    **{f"JSON, {orient}": FRAME.to_json(orient=orient) for orient in ("columns", "index", "split", "table")},
    "xlsx": workbook([["Notes"]], MESSY),
}


@pytest.mark.parametrize("name", SAVED)
def test_values_stay_text_however_the_file_was_saved(tmp_path, name):
    assert read(tmp_path, SAVED[name]) == RECORDS


@pytest.mark.parametrize(("word", "encoding"), [("café “ici”", "cp1252"), ("Столица России это город", "cp1251")])
def test_a_windows_encoding_is_read_and_named(tmp_path, word, encoding):
    with pytest.warns(InterpWarning, match=f"read as {encoding}"):
        assert read(tmp_path, f"prompt;correct;wrong\r\n{word};a;b".encode(encoding))[0]["prompt"] == word


def test_numbers_keep_their_spelling(tmp_path):
    records = read(tmp_path, '{"prompt": 7, "correct": 1.50, "wrong": 1e3}')
    assert records == [{"prompt": "7", "correct": "1.50", "wrong": "1e3"}]
    assert read(tmp_path, workbook([["item"], [7]], number_format="000"), columns=["item"]) == [{"item": "007"}]
    assert read(tmp_path, '["a", 12]', columns=["item"]) == [{"item": "a"}, {"item": "12"}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("prompt,correct,wrng\na,b,c\n", "lacks the column wrong. It has 'prompt', 'correct', 'wrng'"),
        ("prompt,correct,wrong\n", "has no rows"),
        ("", "lacks the column"),
        ("prompt,correct,wrong\na,b,c\nx, y,b,c\n", "line 3: 4 values under 3 columns"),
        ('prompt,correct,wrong\n"a\nb",b,c\na,,c\n', "line 4: correct is missing"),
        ("prompt,correct,wrong,note\na,b,c,\nx, y,b,c,\n", "line 3: 5 values under 4 columns"),
        ('prompt,correct,wrong\n"a,b,c\n', "line 2: unexpected end"),
        ("prompt,correct,wrong,wrong\na,b,c,d\n", "line 2: the column 'wrong' appears twice"),
        ('{"prompt": "a", "correct": "b", "wrong": "c", "wrong": "d"}', "appears twice"),
        ('{"prompt": "a", "correct": true, "wrong": "c"}', "line 1: correct must be text"),
        ('{"prompt": "\\ud800", "correct": "b", "wrong": "c"}', "half of a character"),
        ('{"prompt": "a"}\n{"prompt": "a",', "line 2, column 16: not valid JSON"),
        (json.dumps({"train": RECORDS, "test": RECORDS}), "several tables: train, test"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not text"),
        (b"\xd0\xcf\x11\xe0", "Save it as xlsx"),
        (SAVED["xlsx"][:900], "not a readable workbook"),
        (workbook(MESSY, MESSY), "several sheets"),
        (workbook([COLUMNS, ["a", datetime.date(2024, 3, 1), "c"]]), "row 2: correct was turned into a date"),
        (workbook([COLUMNS, ["a", "b", True]]), "row 2: wrong was turned into a truth value"),
        (workbook([COLUMNS, ["=A1", "b", "c"]], formulas=True), "row 2: prompt is the formula"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, content, message):
    with pytest.raises(InterpError, match=re.escape(message)):
        read(tmp_path, content)


def test_a_dataframe_serves_every_option_and_says_what_pandas_lost(dat, tmp_path):
    pairs = pd.DataFrame({"Donor": ["la^", "lo^"], "recipient": ["li^", "lu^"], "target": "la", "answer": "li"})
    pairs.to_excel(tmp_path / "pairs.xlsx")
    of_frame = interp.mediate(dat, data=pairs).table
    of_file = interp.mediate(dat, data=tmp_path / "pairs.xlsx").table
    pd.testing.assert_frame_equal(of_frame, of_file)
    items = pd.DataFrame({"item": ["ba", "bi", "bo", "bu"]})
    prompts = interp.evaluate(dat, shots=1, prompts=2, items=items, out=tmp_path / "run").tables["behaviour_prompts"]
    assert set(re.findall(r"\w+", " ".join(prompts.prompt))) == set(items.item)
    with pytest.raises(InterpError, match=r"row 1: prompt is missing.*keep_default_na"):
        read_records(pd.read_csv(io.StringIO(SAVED["clean"]), dtype=str), Columns(tuple(COLUMNS)))


def test_text_is_never_a_formula_and_a_saved_table_can_be_given_back(gpt2, tmp_path):
    table = pd.DataFrame({"prompt": ["=1+", "'@a b"], "correct": ["2", " c"], "wrong": ["3", " d"]})
    first = interp.evaluate(gpt2, data=table, out=tmp_path)
    assert pd.read_csv(tmp_path / "behaviour_prompts.csv").prompt.tolist() == ["'=1+", "''@a b"]
    again = interp.evaluate(gpt2, data=tmp_path / "behaviour_prompts.csv")
    for result in (first, interp.open_run(tmp_path), again):
        assert result.tables["behaviour_prompts"].prompt.tolist() == table.prompt.tolist()


@pytest.mark.parametrize(
    ("prompt", "correct", "message"),
    [
        ("Ask", " Zbigniewski", "' Zbigniewski' is not a single token"),
        ("Mary gave it to ", "Mary", "'Mary' merges with the end of the prompt"),
        ("Mary gave it to ", " Mary", "' Mary' starts with a space, and the prompt ends with one"),
        ("Ask", " John", "the same token"),
        ("word " * 1100 + "end", " Mary", "too long"),
    ],
    ids=lambda value: value[:30],
)
def test_answers_are_tokenized_in_context(gpt2, prompt, correct, message):
    with pytest.raises(InterpError, match=f"row 0: .*{re.escape(message)}"):
        read_table(pd.DataFrame([{"prompt": prompt, "correct": correct, "wrong": " John"}]), gpt2, single_tokens=True)


def test_the_rest_of_a_word_can_be_asked_for(gpt2):
    table = pd.DataFrame([{"prompt": "Mr Durs", "correct": "ley", "wrong": " and", "verbatim": True}])
    assert gpt2.answer_label(read_table(table, gpt2)[0].correct_id) == "ley"


def test_both_directions_of_a_pair_are_one_set_and_lengths_must_agree(dat, tmp_path):
    file = tmp_path / "pairs.csv"
    file.write_text("donor,recipient,target,answer\nla^,li^,la,li\nlo^,lu^,lo,lu\nli^,la^,li,la\n")
    assert [pair.cluster for pair in read_table(file, dat)] == [0, 1, 0]
    file.write_text("donor,recipient,target,answer\nla^,li^lo^,la,li\n")
    with pytest.raises(InterpError, match=r"1 of 1 rows have none: row 0 \(4 and 2 tokens\)"):
        interp.mediate(dat, data=file, positions="all")


VALUES = st.text(st.sampled_from(list(" \t\n,;|\"'=#{[`é語😀0aN")), min_size=1, max_size=6).filter(str.strip)


@PROPERTY
@given(st.lists(st.tuples(VALUES, VALUES, VALUES), min_size=1, max_size=4), st.sampled_from(",;\t|"), st.data())
def test_any_table_is_read_back_from_any_format(tmp_path_factory, rows, delimiter, data):
    records = [dict(zip(COLUMNS, row, strict=True)) for row in rows]
    folder = tmp_path_factory.getbasetemp()
    ending = data.draw(st.sampled_from(["\n", "\r\n"]))
    text = delimited([COLUMNS, *rows], delimiter, ending)
    for content in (text, json.dumps(records, ensure_ascii=False)):
        encoding = data.draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
        assert read(folder, content.encode(encoding)) == records
    assert read(folder, workbook([COLUMNS, *rows])) == records
    assert [record.values for record in read_records(pd.DataFrame(records), Columns(tuple(COLUMNS)))] == records


@pytest.mark.filterwarnings("ignore::interp.InterpWarning")
@settings(PROPERTY, max_examples=300)
@given(st.sampled_from(sorted(SAVED)), st.integers(0, 200), st.integers(0, 5), st.binary(max_size=3))
def test_a_damaged_file_gives_whole_rows_or_a_plain_error(tmp_path_factory, name, at, cut, noise):
    raw = SAVED[name].encode() if isinstance(SAVED[name], str) else SAVED[name]
    with contextlib.suppress(InterpError):
        rows = read(tmp_path_factory.getbasetemp(), raw[:at] + noise + raw[at + cut :])
        assert rows
        assert all(isinstance(row[column], str) and row[column] for row in rows for column in COLUMNS)


@PROPERTY
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 7)), min_size=1), st.text("0129.,- e²\n", max_size=7))
def test_heads_are_read_as_written_or_refused(dat, heads, noise):
    parsed = parse_heads(" , ".join(f"{layer}.{index}" for layer, index in heads), dat.cfg)
    assert list(parsed) == list(dict.fromkeys(heads))
    assert parse_heads(format_heads(parsed), dat.cfg) == parse_heads(heads, dat.cfg) == parsed
    with contextlib.suppress(InterpError):
        written = {tuple(map(int, name.split("."))) for name in format_heads(parse_heads(noise, dat.cfg)).split(",")}
        assert written == {tuple(map(int, name.split("."))) for name in noise.split(",")}


@PROPERTY
@given(st.lists(st.integers(-9, 8), min_size=1), st.text("019.,-_ ²al", max_size=6))
def test_positions_index_as_python_does_or_are_refused(positions, noise):
    expected = {range(9)[position] for position in positions}
    for form in (positions, ", ".join(map(str, positions))):
        assert set(Prompt((0,) * 9).resolve(parse_positions(form))) == expected
    with contextlib.suppress(InterpError):
        assert set(Prompt((0,) * 9).resolve(parse_positions(noise))) <= set(range(9))


def test_ids_and_indices_may_have_a_point_or_spaces(dat, tmp_path):
    file = tmp_path / "pairs.csv"
    file.write_text('clean,corrupted,correct_idx,incorrect_idx,at_a,at_b\nla^li^,bo^bu^,3.0, 4,2.0," 0, -1"\n')
    (pair,) = read_table(file, dat)
    assert (pair.correct_id, pair.wrong_id) == (3, 4)
    assert pair.named == (("a", (2,)), ("b", (0, 3)))


def test_an_empty_settings_file_is_reported(tmp_path):
    (tmp_path / "study.toml").touch()
    with pytest.warns(interp.InterpWarning, match="is empty"):
        assert read_toml(tmp_path / "study.toml") == {}
