"""Training on a stand-in for Apple's MPS: CPU tensors that refuse what torch refuses there."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import interp
from interp.training import loop

MODEL = "model = {n_layers = 1, d_model = 8, d_mlp = 8, n_ctx = 32, sensory = {n_heads = 2}}"
DATA = {
    "rules": "{items = 8, batches = [{shots = 1, prompts = 2}]}",
    "text": '{text = "text.txt", vocabulary = 300, length = 8, items = 4, batches = [{shots = 1, prompts = 2}]}',
    "sorting": "{sort = 2, items = 4, sequences = 2}",
}


class OnMps(torch.Tensor):
    """Whatever is computed from a tensor of this class is of this class too, until it is moved to the CPU."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if function is torch.Tensor.cpu:
            return result.as_subclass(torch.Tensor)
        if any(isinstance(leaf, cls) and leaf.dtype == torch.float64 for leaf in tree_leaves(result)):
            raise TypeError(
                "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64."
            )
        return result


@pytest.mark.usefixtures("brief_final_test")
@pytest.mark.parametrize("data", DATA)
def test_training_and_its_tests_need_no_float64_on_the_device(data, tmp_path, monkeypatch):
    def place(model, device):
        model.unembed.register_forward_hook(lambda _, inputs, output: output.as_subclass(OnMps))
        return model

    monkeypatch.setattr("interp.training.train.place", place)
    monkeypatch.setenv("INTERP_CACHE", str(tmp_path))
    (tmp_path / "text.txt").write_text("the cat\nsat on a mat\nand\nso\ndid\nwe\n" * 60)
    recipe = f"steps = 2\nvalidation = {{shots = [1], prompts = 2}}\n{MODEL}\ndata = {DATA[data]}"
    (tmp_path / "recipe.toml").write_text(recipe)
    assert interp.train(tmp_path / "recipe.toml", out=tmp_path / "model", device="cpu").origin.step == 2


def test_gradients_are_clipped_one_by_one_and_a_missing_operation_gives_one_message(monkeypatch):
    class Model(torch.nn.Linear):
        device = torch.device("mps")

    class Data:
        def begin_step(self, model, step):
            pass

        def loss(self, model):
            return model(torch.ones(2)).sum()

    def unsupported(*_, **__):
        raise NotImplementedError("The operator is not currently implemented for the MPS device.")

    # What torch does on MPS, where `foreach=True` raises.
    monkeypatch.setattr("torch.nn.utils.clip_grad._device_has_foreach_support", lambda *_: False)
    monkeypatch.setattr("torch.nn.utils.clip_grad._has_foreach_support", lambda *_: False)
    model = Model(2, 2)
    plan = loop.Schedule(steps=1)
    before = model.weight.clone()
    optimiser = torch.optim.AdamW(model.parameters())
    loop._step(model, Data(), [optimiser], plan, 1)
    assert not torch.equal(model.weight, before)

    monkeypatch.setattr(Data, "loss", unsupported)
    with pytest.raises(interp.InterpError, match=r"Training failed on mps \(The operator.*Use the device cpu"):
        loop.fit(model, Data(), plan, loop.Progress(False))


def test_a_type_that_the_device_lacks_makes_auto_fall_back(monkeypatch):
    def without_float64(*_):
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype.")

    monkeypatch.setattr("interp.models.devices.accelerators", lambda: ["mps"])
    monkeypatch.setattr("interp.models.devices._logits_on", without_float64)
    with pytest.warns(interp.InterpWarning, match="Not using mps"):
        assert interp.load("dat-tiny").device.type == "cpu"
