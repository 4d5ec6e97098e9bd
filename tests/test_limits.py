"""Input past a limit is refused by name, and settings files get the care that tables do."""

import io
import json
import shutil
import zipfile

import oracles
import pytest
from PIL import Image

import interp
from interp import InterpError, limits
from interp.io.records import read_records
from interp.io.rows import Columns
from interp.models.loading.sources import BUNDLED
from interp.studies.identity_rules.plan import read_plan


def zipped(chunk, times):
    content = io.BytesIO()
    with (
        zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("a", "w") as file,
    ):
        for _ in range(times):
            file.write(chunk)
    return content.getvalue()


TABLES = {
    "1,000,000 rows": lambda: b"item\n" + b"a\n" * (limits.ROWS + 1),
    "limit of 1,000,000 rows": lambda: b'{"item": "a"}\n' * (limits.ROWS + 1),
    "more than the limit of 1,000,000": lambda: zipped(b"<row></row>" * 10**5, 11),
    "10,000 columns": lambda: b"item" + b",a" * limits.COLUMNS,
    "100,000 characters": lambda: b"item\n" + b"a" * 200_000,
    "nested deeper": lambda: b"[" * 100_000,
    "deeper than the limit of 32": lambda: b'{"item": "a", "b": ' + b"[" * 40 + b"]" * 40 + b"}",
    "unpacks to more": lambda: zipped(bytes(limits.MB), 201),
}


@pytest.mark.parametrize("message", TABLES)
def test_a_table_past_a_limit(tmp_path, message):
    (tmp_path / "a").write_bytes(TABLES[message]())
    with pytest.raises(InterpError, match=message):
        read_records(tmp_path / "a", Columns(("item",)))


def test_a_file_past_the_size_limit(tmp_path):
    with (tmp_path / "a").open("wb") as file:
        file.truncate(limits.TABLE_BYTES + 1)
    for call, size in ((lambda path: read_records(path, Columns(("item",))), 200), (interp.study, 10)):
        with pytest.raises(InterpError, match=f"larger than the limit of {size} MB"):
            call(tmp_path / "a")
    Image.new("1", (13_000, 13_000)).save(tmp_path / "a.png")
    with pytest.raises(InterpError, match="150,000,000 pixels"):
        interp.load("dat-vision-tiny")(tmp_path / "a.png")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a = " + "[" * 5000, "nested deeper"),
        ("a." * 100_000 + "a = 1", "nested deeper"),
        ("prompts = 1_000_000_000", "prompts: Input should be less than or equal to 1000000"),
        ("presett = 'quick'", "Did you mean 'preset'"),
        ("[robustness]\nshots = 2", "belongs in another table"),
        ("shots = “2”", "not valid TOML.*line 1"),
        ("format_version = 99", "Upgrade interp"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_study_file(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text, encoding="utf-8")
    with pytest.raises(InterpError, match=message):
        interp.study(tmp_path / "a.toml")


@pytest.mark.filterwarnings("ignore::interp.InterpWarning")
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_study_file_in_a_windows_encoding(tmp_path, encoding):
    (tmp_path / "a.toml").write_bytes("# Étude\r\nseparator = '§'\r\n".encode(encoding))
    assert read_plan(tmp_path / "a.toml", None, {}).plan.separator == "§"


@pytest.mark.parametrize("option", ["shots", "prompts", "controls"])
def test_a_count_past_its_limit(dat, option):
    with pytest.raises(InterpError, match=f"{option} is 1,000,000,000, above the limit"):
        interp.intervene(dat, **{option: 10**9})


@pytest.mark.parametrize(
    ("name", "key"),
    [("gpt2", "n_layer"), ("gpt2", "num_labels"), ("llama", "head_dim"), ("plain", "n_layers"), (None, "n_ctx")],
)
def test_a_configuration_past_a_limit(tmp_path, name, key):
    if name:
        oracles.build(name).save_pretrained(tmp_path)
    else:
        shutil.copytree(BUNDLED / "dat-tiny", tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    config.get("model", config)[key] = 10**12
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InterpError, match=f"{key} = 1,000,000,000,000, above the limit"):
        interp.load(tmp_path)
