"""Both readers give the text that was saved, or refuse."""

import gzip

import pytest

import interp
from interp import InterpError, InterpWarning
from interp.io.files import as_text, read_pieces

SAMPLED = 2**22  # bytes from which `read_pieces` learns the encoding


@pytest.fixture(params=["whole", "in pieces"])
def read(request, tmp_path):
    def text_of(raw):
        path = tmp_path / "text"
        path.write_bytes(raw)
        return as_text(raw, path) if request.param == "whole" else "".join(read_pieces(path))

    return text_of


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "text",
    [
        "",
        "é",
        "\x1b[31mcafé\x1b[0m\n" * 20,
        "+AGE- ~{<:~} \x1b$B",  # also UTF-7, HZ and ISO-2022
        "Ã©Â§¤¦",
        "a lost \N{REPLACEMENT CHARACTER}",
        '<?xml version="1.0" encoding="cp1251"?>é',
    ],
)
def test_valid_utf_8_is_never_overruled(read, text):
    assert read(text.encode()) == text


def test_utf_8_may_begin_long_after_ascii_with_a_form_feed(read):
    text = "a page\f\n" * (SAMPLED // 8 + 9) + "café 猫"
    assert read(text.encode())[-30:] == text[-30:]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("shift", ["", "a"])
def test_a_character_may_lie_across_the_end_of_the_sample(read, encoding, shift):
    text = shift + "🙂" * (SAMPLED // 4 + 9) + "\n"
    assert read(text.encode(encoding))[-30:] == text[-30:]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_byte_order_mark_is_followed_and_dropped(read, encoding):
    assert read("\ufeffcafé 猫\nb".encode(encoding)) == "café 猫\nb"


@pytest.mark.parametrize(
    ("prompt", "encoding"),
    [
        ("It\N{RIGHT SINGLE QUOTATION MARK}s John\N{RIGHT SINGLE QUOTATION MARK}s", "cp1252"),
        ("20 °C – hot…", "cp1252"),
        ("It costs £5 or €6", "cp1252"),
        ("Müller gab es Jörg", "cp1252"),
        ("Mañana will be", "cp1252"),
        ("Mañana is", "cp1252"),
        ("Ça va très bien", "cp1252"),
        ("à la crème", "cp1252"),
        ("crêpe", "cp1252"),
        ("5 µm, or ½ cup", "cp1252"),
        ("Zażółć gęślą jaźń", "cp1250"),
        ("Столица России это город", "cp1251"),
        ("日本の首都は東京です", "cp932"),
    ],
)
def test_a_csv_from_excel_is_read_in_its_code_page(read, prompt, encoding):
    text = f"prompt;correct;wrong\n{prompt};a;b\n"
    with pytest.warns(InterpWarning, match="not UTF-8, and was read as"):
        assert read(text.replace("\n", "\r\n").encode(encoding)) == text


@pytest.mark.parametrize("raw", [gzip.compress(b"some text", mtime=0), b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", b"a\0b\0"])
def test_what_is_not_text_is_refused(read, raw):
    with pytest.raises(InterpError, match="not text in a known encoding"):
        read(raw)


def test_a_long_file_that_changes_its_encoding_is_refused(tmp_path):
    path = tmp_path / "text"
    path.write_bytes(b"a line.\n" * (SAMPLED // 8 + 9) + "café au lait".encode("cp1252"))
    with pytest.raises(InterpError, match="goes on in another encoding"):
        list(read_pieces(path))


def test_a_last_letter_is_not_taken_for_half_of_one_in_utf_8(read):
    with pytest.warns(InterpWarning, match="cp1252"):
        assert read("item\ncafé".encode("cp1252")) == "item\ncafé"


@pytest.mark.filterwarnings("ignore::interp.InterpWarning")
def test_a_saved_run_says_which_code_page_was_read(dat, tmp_path):
    (tmp_path / "a.csv").write_bytes("prompt,correct,wrong,note\nla^li^,la,li,Mañana will be\n".encode("cp1252"))
    interp.evaluate(dat, data=tmp_path / "a.csv", out=tmp_path / "run")
    saved = interp.open_run(tmp_path / "run")
    assert saved.tables["behaviour_prompts"].note.tolist() == ["Mañana will be"]
    assert "a.csv is not UTF-8, and was read as cp1252, giving 'Mañana'" in saved.reading[-1]

    (tmp_path / "items.csv").write_bytes("item,note\nba,Mañana\nbi,\nbo,\nbu,\n".encode("cp1252"))
    (line,) = interp.evaluate(dat, items=tmp_path / "items.csv", shots=1, prompts=2).reading
    assert "items.csv is not UTF-8, and was read as cp1252" in line
