"""One question has one answer, whichever analysis asks it, and every method of a sweep takes every edit."""

import hook_loop
import numpy as np
import pandas as pd
import pytest
import torch
from test_circuits import PAIRS, hooked
from test_sweep import RULES

import interp
from interp import InterpError, limits
from interp.edits import Add, Apply, At, Block, Mean, Noise, Patch, Project, Restore, Scale, Set, Zero, each
from interp.engine import memory
from interp.engine.screen import screen

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")


def effects(result):
    return result.table.query("rule == 'all' and variant != 'baseline'").effect.to_numpy()


@pytest.fixture
def no_work(monkeypatch):
    monkeypatch.setattr("interp.models.nn.block.Block.project", lambda *_, **__: pytest.fail("The model was run."))


@pytest.mark.parametrize("metric", ["margin", "logprob", "loss"])
@pytest.mark.parametrize("kind", ["plain", "gpt2"])
def test_the_gradient_is_the_slope_of_any_edit(kind, metric):
    """The gradient's estimate is compared with the exact effect of going a small part of the way."""
    model = hooked(kind, torch.float64)
    step = 1e-4
    value = np.random.default_rng(0).normal(size=model.cfg.d_model)
    at = At("mlp_out", 1, positions=[2, -1])
    base = Noise(At("embed", positions=1), 0.3)
    options = {"data": PAIRS, "metric": metric}
    edits = [Zero(at), Scale(at, 3), Mean(at), Patch(at), Set(at, value), Add(at, value), Project(at, value)]
    edits += [Apply(at, lambda x, rows: x.tanh()), Noise(at, 1), Restore(at)]
    edits += [Zero(At("post", 0, 3)), Patch(At("z", 1, 1)), Restore(At("embed")), Zero(At("pattern", 0, 1))]
    kept = {}

    def keep(x, rows):
        kept.update(zip(rows.tolist(), x.clone(), strict=True))
        return x

    def part_way(x, rows):
        unedited = torch.stack([kept[row] for row in rows.tolist()])
        return torch.lerp(unedited, x, step)

    small = [[Apply(edit.at, keep), edit, Apply(edit.at, part_way)] for edit in edits]
    slopes = [effects(interp.sweep(model, [variant], base=base, **options))[0] / step for variant in small]
    estimated = interp.sweep(model, edits, base=base, method="gradient", **options)
    assert np.abs(slopes).min() > 1e-5
    assert effects(estimated) == pytest.approx(slopes, rel=0.01, abs=1e-5)
    assert estimated.table.method.tolist() == ["exact"] + ["gradient"] * len(edits)


def test_integrated_estimates_of_a_sites_units_add_up_to_their_joint_effect():
    model = hooked("gpt2")
    edit = Zero(At("post", 1))
    joint_effect = effects(interp.sweep(model, [edit], data=PAIRS))[0]
    apart = each(edit, "unit")

    def error_of(method):
        estimates = effects(interp.sweep(model, apart, data=PAIRS, method=method))
        return abs(estimates.sum() - joint_effect)

    assert error_of("integrated") < error_of("gradient") / 100


def test_a_screen_makes_the_largest_exact(dat):
    neurons = each(Zero(At("post", positions="final")), "layer", "unit")
    exact = interp.sweep(dat, neurons, data=RULES, method="exact")
    screened = interp.sweep(dat, neurons, data=RULES, method="screen")
    is_exact = screened.table.method.to_numpy()[1:] == "exact"
    ten_largest = np.argsort(-abs(effects(exact)))[:10]
    assert is_exact[ten_largest].all()
    assert is_exact.mean() < 0.3
    assert effects(screened)[is_exact] == pytest.approx(effects(exact)[is_exact], abs=1e-4)


def test_a_screen_does_not_join_blocks_that_cover_every_key_between_them(dat):
    data = [{"prompt": "la^li^la\nbo^bu^bo\nki^ku^ki\nda^do^", "correct": "da", "wrong": "do"}]
    blocks = each(Block(At("pattern", 1)), "position", "key")
    exact = effects(interp.sweep(dat, blocks, data=data, method="exact"))
    estimated = effects(interp.sweep(dat, blocks, data=data, method="screen"))
    assert np.isfinite(estimated).all()
    assert np.argmax(abs(estimated)) == np.argmax(abs(exact))


@pytest.mark.parametrize("hidden", [0, 1234, 4999])
def test_a_screen_finds_a_variant_that_has_no_gradient_without_running_them_all(hidden):
    truth = np.random.default_rng(0).normal(size=(2, 5000, 1)) * 0.01
    estimates = truth.copy()
    truth[:, hidden] = 3
    estimates[:, hidden] = 0
    runs = []

    def exact(groups):
        runs.extend(groups)
        return np.stack([truth[:, group].sum(1) for group in groups], axis=1)

    assert screen(estimates, range(1, 17), [range(5000)], exact, np.array([1e-6]), [0] * 5000)[hidden]
    assert estimates == pytest.approx(truth)
    assert len(runs) < 100


def test_analyses_agree_on_one_table(dat):
    data = pd.concat([RULES.assign(set="a"), RULES.assign(set="b", donor=RULES.prompt)])
    swept = interp.sweep(dat, [Mean(At("z", 2, 4, "final")), Patch(At("z", 2, 4, "final"))], data=data)
    ablated = interp.intervene(dat, heads="2.4", mode="mean", positions="final", controls=0, data=data)
    mediated = interp.mediate(dat, data=data)
    margins = ablated.tables["interventions_prompts"].groupby("condition", sort=False, observed=True).margin.mean()
    assert margins.iloc[1] - margins.iloc[0] == pytest.approx(effects(swept)[0], abs=1e-4)
    head = mediated.table.query("layer == 2 and head == 4").iloc[0]
    swept_patch = swept.table.iloc[2][["effect", "effect_low"]].tolist()
    assert [-head.effect, -head.effect_high] == pytest.approx(swept_patch, abs=1e-3, nan_ok=True)
    for result, name in ((swept, "sweep"), (ablated, "interventions"), (mediated, "mediation")):
        assert result.tables[f"{name}_prompts"]["set"].nunique() == 2


def test_several_metrics_are_each_as_they_would_be_alone(dat):
    metrics = ["margin", "accuracy", "kl", "loss", "kl_text"]
    variants = each(Zero(At("mlp_out")), "layer")
    together = interp.sweep(dat, variants, data=RULES, metric=metrics).table
    for metric in metrics:
        alone = interp.sweep(dat, variants, data=RULES, metric=metric).table
        assert together[together.metric == metric].value.tolist() == pytest.approx(alone.value.tolist(), abs=1e-4)


def test_axes_become_columns_and_choose_the_figure(dat):
    def drawn(variants, **options):
        result = interp.sweep(dat, variants, data=RULES, **options)
        return result.table, type(result.figure().panels[0]).__name__

    grid = {(layer, size): Scale(At("z", layer), size) for layer in (0, 1) for size in (0.5, 2)}
    table, kind = drawn(grid, axes=["layer", "size"])
    assert kind == "Heatmap"
    assert table.layer[1:].tolist() == [0, 0, 1, 1]
    assert table["size"][1:].tolist() == [0.5, 2] * 2
    assert drawn(each(Zero(At("z")), "layer"))[1] == "Plot"
    assert drawn({site: Zero(At(site, 0)) for site in ("z", "mlp_out")}, axes="site")[1] == "Bars"


@pytest.mark.parametrize(
    "edit", [Noise(At("resid_pre", 1), 1), Apply(At("resid_pre", 1), lambda x, rows: x + torch.randn_like(x))]
)
def test_random_edits_follow_the_seed_and_not_how_the_work_is_split(dat, edit):
    def margins(variants, data=RULES, **options):
        rows = interp.sweep(dat, variants, data=data, **options).tables["sweep_prompts"]
        return rows[rows.variant == "it"].value.to_numpy()

    usual = margins({"it": edit})
    others = {"other": [edit, Zero("2.4")], "it": [edit, Scale("0.0", 1)]}
    assert margins(others, RULES[::-1], memory="1MB")[::-1] == pytest.approx(usual, abs=1e-3)
    assert abs(margins({"it": edit}, seed=1) - usual).min() > 1e-3
    assert len(set(margins({"it": edit}, RULES.iloc[[0, 0, 0]]))) == 3, "a repeat of a prompt is a further draw"


def test_noise_is_standard_normal_times_std(dat):
    drawn = torch.cat(list(hook_loop.noise_of(dat, Noise(At("embed"), 2), RULES).values()))
    assert [drawn.mean(), drawn.std(), (drawn.abs() > 2).float().mean()] == pytest.approx([0, 2, 0.317], abs=0.1)
    assert len(drawn.unique()) > 0.99 * drawn.numel()


def test_a_file_a_command_and_python_mean_the_same_edit(dat, command, tmp_path):
    expected = effects(interp.sweep(dat, [Zero(At("z", 0, 4, "final"))], prompts=4))
    assert expected != pytest.approx(effects(interp.sweep(dat, [Zero("0.4")], prompts=4)), abs=1)
    edit = '{edit = "zero", at = "z:0:4@final"}'
    (tmp_path / "sweep.toml").write_text(f"prompts = 4\nvariants.a = {edit}")
    assert not command("sweep", "--model", "dat-tiny", "--prompts", 4, "--variants", edit)[0]
    for result in (interp.sweep(dat, file=tmp_path / "sweep.toml"), interp.open_run("runs/sweep")):
        assert effects(result) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("variant", "options", "message"),
    [
        (Zero("0.4"), {"metric": "accuracy", "method": "gradient"}, "accuracy has no slope"),
        (Zero("0.4"), {"metric": "accuracy", "method": "integrated"}, "accuracy has no slope"),
        (Zero("0.4"), {"metric": ["margin", "kl_text"], "method": "gradient"}, "kl_text has no slope"),
        (Restore("0.4"), {}, "nothing to undo"),
        (Patch("0.4"), {"data": ["la^li^"], "metric": "loss"}, "no donor"),
        (Zero("0.4"), {"data": ["la^li^"]}, "a list of texts has none"),
        (Zero("0.4"), {"data": ["la"], "metric": "loss"}, "at least two tokens"),
        (Zero("0.4"), {"base": each(Zero("0.4"), "layer")}, "one is wanted"),
        (each(Zero(At("z")), "position"), {}, "length"),
        (Zero("0.4"), {"data": ["prompts.csv"], "metric": "kl"}, "is a file's name"),
    ],
)
@pytest.mark.usefixtures("no_work")
def test_what_cannot_go_together_is_refused_before_any_work(dat, variant, options, message):
    with pytest.raises(InterpError, match=message):
        interp.sweep(dat, [variant], **{"data": RULES} | options)


@pytest.mark.usefixtures("no_work")
def test_too_many_variants_are_refused_before_any_is_made(dat, monkeypatch):
    for name in ("interp.analyses.sweeps.question.name_variants", "interp.data.sources.read_table"):
        monkeypatch.setattr(name, lambda *_: pytest.fail("That is slow at this size."))
    with pytest.raises(InterpError, match="above the limit of 1,000,000"):
        interp.sweep(dat, [Zero("0.4")] * (limits.VARIANTS + 1))
    with pytest.raises(InterpError, match="100,000 variants on 20,000 prompts"):
        interp.sweep(dat, [Zero("0.4")] * 100_000, data=RULES.iloc[[0] * 20_000])


def test_the_default_budget_keeps_within_a_containers_or_a_jobs_limit(tmp_path, monkeypatch):
    used = memory.psutil.Process().memory_info().rss
    cpu = torch.device("cpu")
    (tmp_path / "job" / "step").mkdir(parents=True)
    (tmp_path / "job" / "memory.max").write_text(f"{used + 100 * memory.MIB}\n")
    (tmp_path / "job" / "step" / "memory.max").write_text("max\n")
    (tmp_path / "own").write_text("0::/job/step\n")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    assert memory.default_budget(cpu) > 32 * memory.MIB
    with monkeypatch.context() as patched:
        patched.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
        assert memory.default_budget(cpu) == 32 * memory.MIB
    monkeypatch.setenv("SLURM_MEM_PER_NODE", str(used // memory.MIB + 100))
    assert memory.default_budget(cpu) == 32 * memory.MIB


@pytest.mark.parametrize("metric", ["kl", "kl_text", "loss", "logprob", "accuracy"])
def test_every_metric_keeps_its_logits_within_the_budget(gpt2, metric, monkeypatch):
    sizes = []
    read_logits = type(gpt2).read_logits

    def counted(model, residual):
        sizes.append(residual[..., 0].numel())
        return read_logits(model, residual)

    monkeypatch.setattr(type(gpt2), "read_logits", counted)
    data = pd.DataFrame({"prompt": [f"Room {number} is on the" for number in range(24)], "correct": " first"})
    interp.sweep(gpt2, each(Zero(At("z", 11)), "unit"), data=data, metric=metric, memory="32MB")
    assert 0 < max(sizes) * gpt2.cfg.d_vocab * 4 <= 32 * memory.MIB / 4


def test_two_noises_at_one_place_are_independent(dat):
    at = At("embed")
    caught = []

    def catch(x, rows):
        caught.append(x.flatten())
        return x

    edits = [Noise(at, 1), Apply(at, catch)]
    interp.sweep(dat, [edits], base=[Zero(at), Noise(at, 1)], data=RULES)
    assert float(torch.cat(caught).var()) == pytest.approx(2, abs=0.2)
