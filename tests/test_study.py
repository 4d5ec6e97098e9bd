"""The study, the commands and training, as a user meets them."""

import html
import json
import re
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import oracles
import pandas as pd
import pytest

import interp
from interp import InterpError, InterpWarning
from interp.models.loading.sources import BUNDLED
from interp.studies.identity_rules.plan import read_plan
from interp.studies.identity_rules.verdicts import CLAIMS
from interp.training.recipe import Recipe

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")

ROOT = Path(__file__).parents[1]
SMALL = {"shots": 2, "prompts": 30, "pairs": 12, "controls": 3}
COLUMNS = {
    "behaviour": "model rule shots n accuracy accuracy_low accuracy_high generation_accuracy forced_choice "
    "wrong_copy margin",
    "mediation": "model stage shots layer head stream n effect effect_low effect_high effect_normalised p_fwer "
    "significant method",
    "routing": "model rule layer head stream attention_correct attention_wrong routing contribution "
    "contribution_relation contribution_symbol",
    "interventions": "model rule condition heads mode scale n accuracy forced_choice margin",
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    out = tmp_path_factory.mktemp("study")
    with warnings.catch_warnings(action="ignore", category=InterpWarning):
        interp.study(model=["dat-tiny", "transformer-tiny", "dat-tiny-early"], out=out, **SMALL)
    return out


def test_a_study_writes_its_tables_and_manifest(saved):
    for name, columns in COLUMNS.items():
        assert set(columns.split()) <= set(pd.read_csv(saved / f"{name}.csv").columns)
        assert len(pd.read_csv(saved / f"{name}_prompts.csv"))
    run = json.loads((saved / "run.json").read_text())
    assert run["format_version"] == 3
    assert run["seed"] == 0
    assert run["arguments"]["bos"] is None
    assert run["arguments"]["pairs"] == 12
    assert run["models"]["dat-tiny"]["fingerprint"] != run["models"]["dat-tiny-early"]["fingerprint"]
    assert sorted(file.name for file in saved.iterdir()) == sorted([*run["files"], "run.json", ".interp-checksums"])


def test_every_claim_has_a_verdict_or_a_reason(saved):
    verdicts = pd.read_csv(saved / "verdicts.csv")
    assert set(verdicts.claim) == set(range(1, 8))
    untested = verdicts.verdict == "not testable"
    assert verdicts[untested].reason.notna().all()
    assert verdicts[~untested][["estimate", "threshold"]].notna().all().all()
    assert (verdicts.estimate_low.notna() != verdicts.no_interval.notna())[~untested].all()
    assert verdicts[verdicts.verdict.isin(["supported", "contradicted"])].p_holm.le(0.05).all()
    tested_parts = verdicts.query("claim == 2 and verdict != 'not testable'").part
    assert set(tested_parts) == {"abstraction", "induction", "retrieval"}
    assert untested[(verdicts.claim <= 3) & (verdicts.model == "dat-tiny-early")].tolist() == [True] * 3


def test_the_report_is_one_file_with_each_figure_beside_its_claim(saved):
    page = (saved / "report.html").read_text()
    body = page[page.rindex("<body>") :]
    without_scripts = re.sub(r"(?s)<script>.*?</script>", "", page)
    assert not re.search(r"<(script|link|img)[^>]+(src|href)=.(?!data:)", without_scripts)
    order = "main-finding grid claim-1 accuracy claim-3 outcomes claim-6 claim-6-figure ablation stage-heads".split()
    assert sorted(order, key=lambda name: body.index(f'id="{name}"')) == order
    link_targets = re.findall('href="#([^"]+)', body)
    assert link_targets
    assert all(f'id="{target}"' in body for target in link_targets)
    for name in ("outcomes", "mediation-dat-tiny", "routing", "dose-response", "ablation"):
        assert f'id="{name}"' in body


def test_the_report_explains_itself(saved):
    page = (saved / "report.html").read_text()
    run = interp.open_run(saved)
    before_figures = page[page.rindex("<body>") : page.rindex('<h2 id="figures"')]
    body = re.sub(r"(?s)<script.*?</script>", "", before_figures)
    text = html.unescape(re.sub(r"<[^>]+>", "", body))
    assert run.tables["behaviour_prompts"].query("shots == 2").prompt.iloc[0] in text
    assert "It has no relational heads" not in text
    assert "GPT-2" not in text
    assert text.count("Supported if") == 7
    assert run.manifest["verdict_rules"] == 5
    assert run.table.applies.any()
    assert all(sentence and sentence in text for sentence in run.table.decided_by[run.table.applies])
    assert "must be above −0.1 and below 0.1" in text
    assert "dat-tiny-early is a checkpoint that was picked for its accuracy" in text
    total = page[page.index("add up to its mean margin") :].split("</details>")[0]
    assert "relational" in total
    assert "symbol" not in total


def test_the_findings_say_in_words_what_the_tables_hold(saved):
    run = interp.open_run(saved)
    text = " ".join(repr(run).split())
    row = run.tables["behaviour"].query("model == 'dat-tiny-early' and shots == 2 and rule == 'all'").iloc[0]
    assert f"dat-tiny-early {row.accuracy:.2f} [{row.accuracy_low:.2f}, {row.accuracy_high:.2f}]" in text
    assert all(f"{number}. {claim.statement}" in text for number, claim in CLAIMS.items())

    def said(verdict, estimate):
        first = (run.table.claim == 1) & run.table.applies
        verdicts = run.table.copy()
        verdicts.loc[first, ["verdict", "estimate", "estimate_low", "estimate_high"]] = verdict, *estimate
        verdicts.loc[first, "statistic"] = "accuracy, baseline − DAT"
        return " ".join(repr(interp.Result(run.tables | {"verdicts": verdicts}, run.manifest)).split())

    assert "dat-tiny is less accurate (baseline − DAT: 0.20 [0.10, 0.30])" in said("supported", (0.2, 0.1, 0.3))
    assert "dat-tiny is more accurate (baseline − DAT: −0.20 [−0.30, −0.10])" in said(
        "contradicted", (-0.2, -0.3, -0.1)
    )


def test_claim_2_finds_the_induction_stage_at_the_query(saved):
    evidence = pd.read_csv(saved / "verdicts_evidence.csv").query("part == 'induction'").set_index("statistic")
    assert evidence.estimate["specialisation, DAT"] > 0.6


@pytest.mark.slow
def test_a_pair_is_declared_on_the_command_line_and_refused_only_for_a_real_obstacle(command, tmp_path):
    """A DAT trained on text and a baseline with no record of training have both never seen the task."""
    for name, source, record in (("dat", "dat-tiny", {"task": "text"}), ("hub", "transformer-tiny", {})):
        config = shutil.copytree(BUNDLED / source, tmp_path / name) / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"training": record}))
    flags = "study --shots=1 --prompts=4 --pairs=2 --unfiltered --model=dat --out=run --overwrite".split()

    def second_claim(*more):
        assert command(*flags, *more)[0] == 0
        return interp.open_run(tmp_path / "run").table.query("claim == 2")

    assert "add --comparable hub,dat" in second_claim("--model", "hub").reason.item()
    assert len(second_claim("--model", "hub", "--comparable", "hub,dat").part.unique()) == 3
    refused = second_claim("--model", "transformer-tiny", "--comparable", "dat,transformer-tiny")
    assert refused.reason.item() == "transformer-tiny was trained on the task and dat was not."
    assert "a comma between them" in command(*flags, "--comparable", "dat")[0]


@pytest.mark.slow
def test_the_same_seed_gives_the_same_bytes_in_another_process(saved, tmp_path):
    flags = [f"--{name}={value}" for name, value in SMALL.items()]
    models = ["--model=dat-tiny", "--model=transformer-tiny", "--model=dat-tiny-early"]
    subprocess.run(
        [sys.executable, "-m", "interp", "study", *models, *flags, "--out", tmp_path], check=True, capture_output=True
    )
    tables = list(saved.glob("*.csv"))
    assert tables
    assert all((tmp_path / table.name).read_bytes() == table.read_bytes() for table in tables)


@pytest.mark.slow
def test_without_a_network_the_default_study_says_what_it_left_out(hub, tmp_path):
    hub.online = False
    with pytest.warns(InterpWarning, match="openai-community/gpt2 is left out"):
        result = interp.study(shots=1, prompts=4, pairs=2, controls=1, out=tmp_path)
    assert list(result.manifest["models"]) == ["dat-abstract (ρ = 0.7)", "transformer-abstract (ρ = 0.7)"]
    assert "openai-community/gpt2 is left out" in (tmp_path / "report.html").read_text()
    for asked in ({"model": ["dat-tiny", "openai-community/gpt2"]}, {"preset": "paper"}):
        with pytest.raises(InterpError, match="Cannot download"):
            interp.study(**asked)


def test_a_model_that_cannot_do_the_task_still_gets_a_report(dat, tmp_path):
    untrained = interp.load(oracles.build("plain", vocab_size=67), tokenizer=dat.tokenizer)
    result = interp.study(model=untrained, out=tmp_path, shots=1, prompts=4, pairs=12)
    assert result.tables["mediation"].empty
    assert "Too few usable pairs" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_a_study_file_declares_pairs_and_a_robustness_grid(tmp_path):
    name = "<b>$mine$"
    shutil.copytree(BUNDLED / "dat-tiny-early", tmp_path / name)
    (tmp_path / "study.toml").write_text(f"""
        models = ["{name}", "transformer-tiny-early"]
        comparable = [["{name}", "transformer-tiny-early"]]
        shots = 1
        prompts = 12
        pairs = 4
        scales = [2]
        [robustness]
        bos = [false, true]
        separator = ["^", "-"]
    """)
    result = interp.study(tmp_path / "study.toml", controls=1, out=tmp_path / "out")
    reasons = result.table.query("claim <= 3").reason
    assert not reasons.empty
    assert reasons.str.contains("picked for its accuracy").all()
    assert list(result.manifest["models"]) == [name, "transformer-tiny-early"]
    grid = result.tables["robustness_behaviour"]
    assert set(zip(grid.bos, grid.separator, strict=True)) == {(False, "^"), (True, "^")}
    assert list(grid[~grid.bos].margin) == list(result.tables["behaviour"].margin) != list(grid[grid.bos].margin)
    assert any("separator='-'" in note and "not one token" in note for note in result.manifest["notes"])
    page = (tmp_path / "out" / "report.html").read_text()
    assert "&lt;b&gt;$mine$" in page
    assert name not in page
    keys_with_the_bare_name = set(re.findall(r'"(\w+)": \[?"[^"]*\\u003cb\\u003e\$mine', page))
    assert keys_with_the_bare_name == {"option"}, "a menu shows it as text, and plotly would read it as markup"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("shot = 4", "Unknown key 'shot'. Did you mean 'shots'"),
        ("[robustness]\nseperator = ['-']", "Did you mean 'separator'"),
        ("shots = 0", "shots: Input should be greater than 0"),
        ("shots = ", "not valid TOML"),
        ("format_version = 99", "Upgrade"),
        ("preset = 'huge'", "preset must be one of"),
        ("models = ['dat-tiny']\ncomparable = [['dat-tiny', 'other']]", "'other', which is not among the models"),
    ],
)
def test_a_bad_study_file_is_refused(tmp_path, text, message):
    (tmp_path / "study.toml").write_text(text)
    with pytest.raises(InterpError, match=message):
        interp.study(tmp_path / "study.toml")


def test_the_presets_and_study_files_are_valid():
    paper = read_plan(None, "paper", {}).plan
    assert (paper.shots, paper.pairs) == (10, 200)
    assert paper.comparable == (paper.models,)
    files = [file for file in (ROOT / "analyses").glob("*.toml") if "architectures" not in file.read_text()]
    assert files
    assert all(read_plan(file, None, {}).plan.models for file in files)


@pytest.mark.parametrize(
    ("arguments", "table"),
    [
        ("evaluate --shots 1 --shots 2 --prompts 4", "behaviour"),
        ("mediate --stage abstraction --pairs 4 --positions=4,10 --method screen", "mediation"),
        ("route --prompts 8 --bos", "routing"),
        ("intervene --heads 1.5,2.1 --scale 0 --scale 2 --positions all --controls 2 --prompts 4", "interventions"),
    ],
)
def test_each_command_writes_its_table(command, tmp_path, arguments, table):
    flags = ["--model", "dat-tiny", "--model", "transformer-tiny", "--seed", 3, "--device", "cpu", "--out", "o"]
    code, printed = command(*arguments.split(), *flags)
    assert code == 0
    assert "transformer-tiny" in printed.out
    assert set(COLUMNS[table].split()) <= set(pd.read_csv(tmp_path / "o" / f"{table}.csv").columns)
    assert json.loads((tmp_path / "o" / "run.json").read_text())["seed"] == 3


def test_check_prints_keys_parameters_and_perplexity(command):
    code, printed = command("check", "--model", "dat-tiny")
    assert code == 0
    assert re.search(r"(?s)tensors loaded.*parameters +118,848.*perplexity +1\.\d\d .*: plausible", printed.out)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("check --model no/such-model", "Unknown model"),
        ("check --model missing.pt", "no such file"),
        ("evaluate --model dat-tiny --shots 30", "too long"),
        ("evaluate --model dat-tiny --prompts 0", "at least 1"),
        ("evaluate --model dat-tiny --seed -1", "seed"),
        ("evaluate --model dat-tiny --device tpu", "Unknown device"),
        ("evaluate --model dat-tiny --data none.csv", "Cannot read none.csv"),
        ("mediate --model dat-tiny --stage magic", "abstraction, induction, retrieval"),
        ("mediate --model dat-tiny --positions 99", "Position 99 is out of range"),
        ("intervene --model dat-tiny --heads 9.6", "layers 0 to 2 and heads 0 to 7"),
        ("intervene --model dat-tiny --heads nine", "is not a head"),
        ("intervene --model dat-tiny --mode zero --scale 2", "has no effect"),
        ("intervene --model dat-tiny --scale nan", "finite"),
        ("intervene --model transformer-tiny --stream relational", "no relational heads"),
        ("train none.toml", "Cannot read"),
    ],
)
def test_a_mistake_gives_one_plain_message_and_writes_nothing(command, hub, tmp_path, arguments, message):
    code, _ = command(*arguments.split())
    assert re.fullmatch(f"Error: .*{message}.*", code)
    assert not (tmp_path / "runs").exists()


def test_a_different_run_is_replaced_only_when_asked(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for _ in range(2):
        interp.evaluate("dat-tiny", shots=1, prompts=2, out=tmp_path)
    with pytest.raises(InterpError, match="holds a different run"):
        interp.route("dat-tiny", prompts=2, out=tmp_path)
    assert (tmp_path / "behaviour.csv").exists()
    interp.route("dat-tiny", prompts=2, out=tmp_path, overwrite=True)
    assert not (tmp_path / "behaviour.csv").exists()
    assert (tmp_path / "routing.csv").exists()
    assert (tmp_path / "notes.txt").exists()


def test_help_imports_no_heavy_library():
    script = "import sys, interp.cli; print(sorted({'torch', 'pandas', 'numpy', 'transformers'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout == "[]\n"


def test_the_public_names_all_resolve():
    assert [getattr(interp, name).__name__.removeprefix("interp.") for name in interp.__all__] == interp.__all__


@pytest.mark.usefixtures("brief_final_test")
def test_training_learns_repeats_and_reloads(tmp_path):
    recipe = tmp_path / "recipe.toml"
    bundled = (ROOT / "models" / "dat-tiny.toml").read_text()
    recipe.write_text(bundled.replace("every = 20", "every = 10").replace("prompts = 256", "prompts = 4"))

    def train(folder, seed):
        return interp.train(recipe, out=tmp_path / folder, steps=30, seed=seed, device="cpu")

    first = train("a", seed=0)
    again = train("b", seed=0)
    other = train("c", seed=1)
    assert first.fingerprint() == again.fingerprint() != other.fingerprint()
    loss = pd.read_csv(tmp_path / "a" / "training.csv").loss
    assert loss.iloc[-1] < loss.iloc[0]
    assert interp.load(tmp_path / "a")("la^li^").shape == (1, 4, 67)


def test_the_bundled_recipes_share_their_data_and_budget():
    dat, transformer = (Recipe.read(ROOT / "models" / f"{name}-tiny.toml") for name in ("dat", "transformer"))
    assert dat.model_dump(exclude={"model"}) == transformer.model_dump(exclude={"model"})
    records = [interp.load(f"{name}-tiny").origin.training for name in ("dat", "transformer")]
    assert records[0] == records[1]
    assert records[0]["steps"] == dat.steps
