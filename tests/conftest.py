import gc
import sys

import pytest
from fake_hub import FakeHub
from huggingface_hub import close_session

import interp
import interp.cli
from interp.errors import UnavailableError

GPT2 = "openai-community/gpt2"
SLOW_FIXTURES = {"gpt2", "cluster", "sorter"}  # a large download, several processes, and a model to train


@pytest.hookimpl(tryfirst=True)  # before -m selects by mark
def pytest_collection_modifyitems(items):
    for test in items:
        if SLOW_FIXTURES.intersection(test.fixturenames):
            test.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # or every full garbage collection would walk the objects of all the imported libraries


def slow_except(cases, *quick):
    """Give the parameters of a costly test, of which `make test` runs only the quick ones."""
    assert set(quick) <= set(cases)
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]


@pytest.fixture(scope="session")
def gpt2():
    try:
        model = interp.load(GPT2, device="cpu")
        assert model.tokenizer
    except UnavailableError as error:
        pytest.skip(str(error))
    return model


@pytest.fixture(scope="session")
def dat():
    return interp.load("dat-tiny", device="cpu")


@pytest.fixture(scope="session")
def early():
    return interp.load("dat-tiny-early", device="cpu")


@pytest.fixture
def brief_final_test(monkeypatch):
    """Shorten training's final test, which would take most of the time of a run of a few steps."""
    monkeypatch.setattr("interp.training.rules._TEST_PROMPTS", 20)


@pytest.fixture
def no_ruleless_control(monkeypatch):
    """Skip the ruleless control, which is half the time of `evaluate` and changes none of its other tables."""
    monkeypatch.setattr("interp.studies.identity_rules.behaviour.ruleless_control", lambda *_: {})


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Point the hub's client at a `FakeHub`, with an empty cache."""
    with FakeHub() as fake:
        settings = {
            "ENDPOINT": fake.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": fake.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        close_session()  # the client reads the proxy settings when it is made
        yield fake
    close_session()


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Give a function that runs `interp ...` in a scratch folder.

    The function returns what the command exits with (0, or a message) and what it prints.
    """
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["interp", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            interp.cli.main()
        return stopped.value.code, capsys.readouterr()

    return run
