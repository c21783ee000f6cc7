"""A faulty custom component fails in `plan`, with its file, its line and what was expected."""

import sys

import pytest

from tests.support.helpers import EXAMPLES_DIRECTORY, run_cli, run_local_study, write_study_file

IMPORT_LINE = "import numpy as np, torch; from torch import nn; from tabjepa import TableNetwork\n"
ARMS_BY_INTERFACE = {
    "prior": {"prior": {"name": "custom.py:component"}},
    "mask": {"masking": {"policies": ["custom.py:component"]}},
    "loss": {"objective": {"terms": {"extra": "custom.py:component"}}},
    "optimizer": {"optimizer": {"name": "custom.py:component"}},
    "block": {"model": {"block": "custom.py:component"}},
    "network": {"model": {"name": "custom.py:component"}},
}
# Each prefix is completed by a test case.
PRIOR_PREFIX = (
    "def component(rng, rows, features, classes):\n    X = rng.normal(size=(rows, features)); y = X[:, 0] > 0\n    "
)
MASK_PREFIX = "def component(rng, missing): "
LOSS_PREFIX = "def component(batch): "
OPTIMIZER_PREFIX = "def component(parameters, rate):"
BLOCK_PREFIX = "class component(nn.Module):\n    def __init__(self, settings): super().__init__()\n    def forward"
OPTIMIZER_WITH_UNSAVED_STATE = """class component(torch.optim.SGD):
    def __init__(self, parameters, rate): super().__init__(parameters.values(), rate); self.count = 0
    def step(self):
        self.count += 1
        for weight in self.param_groups[0]["params"]: weight.data -= weight.grad / 100 / self.count"""
EXAMPLE_NETWORK = (EXAMPLES_DIRECTORY / "network.py").read_text().replace("Nano", "component")


def edit_example_network(replacements):
    source = EXAMPLE_NETWORK
    for old, new in replacements.items():
        assert old in source
        source = source.replace(old, new)
    return source


NETWORK_CLASS_LINE = (IMPORT_LINE + EXAMPLE_NETWORK).partition("class component")[0].count("\n") + 1

# The source of a component, and the line and the text that the error should name.
FAULTY_COMPONENTS = {
    "prior": [
        ("def component(rng, rows): ...", 2, "is called with (rng, rows, features, classes)"),
        ("def component(:", 2, "not valid Python"),
        ("import absent_package", 2, "needs absent_package, which is not installed"),
        ("import sys; sys.path.append(LIBRARY); import elsewhere", 2, "neither hashed nor sent"),
        (PRIOR_PREFIX + "import absent_package", 4, "needs absent_package"),
        (PRIOR_PREFIX + "return X[:, features], y", 4, "IndexError"),
        (PRIOR_PREFIX + "return X, y + 0 // classes", 4, "classes=0)"),
        (PRIOR_PREFIX + "return X", 2, "should return the pair X, y"),
        (PRIOR_PREFIX + "return X[:, 1:], y", 2, "shape should be [rows, features]"),
        (PRIOR_PREFIX + "return X, y[:, None]", 2, "shape should be [rows]"),
        (PRIOR_PREFIX + "return X, y * classes", 2, "ids should be integers from 0 to"),
        (PRIOR_PREFIX + "return X, X[:, 0] % 1", 2, "ids should be integers from 0 to"),
        (PRIOR_PREFIX + "return np.where(X > 1, np.nan, X), y", 2, "NaN or an infinity in X"),
        (PRIOR_PREFIX + "return X, y if classes else y * np.nan", 2, "NaN or an infinity in y"),
        (PRIOR_PREFIX + "return X + np.random.rand(), y", 2, "different tables from the same generator"),
        (PRIOR_PREFIX + "return np.random.default_rng(0).random(X.shape), y", 2, "same table from different"),
    ],
    "mask": [
        (MASK_PREFIX + "return missing.T", 2, "with the shape of `missing`"),
        (MASK_PREFIX + "return rng.random(missing.shape)", 2, "array of booleans"),
        (MASK_PREFIX + "return missing", 2, "hid no cell"),
        (MASK_PREFIX + "return np.random.rand(*missing.shape) < 0.3", 2, "from the same generator"),
    ],
    "loss": [
        (LOSS_PREFIX + "return batch.latents.mean()", 2, "a loss for each hidden cell"),
        (LOSS_PREFIX + "return batch.latents[:, 0].log()", 2, "is NaN"),
        (LOSS_PREFIX + "return batch.predictions.detach()", 2, "has no gradient"),
        (LOSS_PREFIX + "return (0 * batch.predictions).sqrt()", 2, "gradient_norm is nan"),
        (LOSS_PREFIX + "return batch.predictions * np.random.rand()", 2, "a resumed run would not end"),
        (
            "class component:\n    def __init__(self, network): network.extra = nn.Linear(1, 1)",
            2,
            "keep it on the term",
        ),
    ],
    "optimizer": [
        (OPTIMIZER_PREFIX + " return None", 2, "should return a torch.optim.Optimizer"),
        (OPTIMIZER_PREFIX + "\n    return torch.optim.SGD(parameters, rate)", 3, "TypeError"),
        (OPTIMIZER_PREFIX + " return torch.optim.SGD([torch.ones(1)])", 2, "changed no weight"),
        (OPTIMIZER_WITH_UNSAVED_STATE, 2, "in state_dict()"),
        (OPTIMIZER_WITH_UNSAVED_STATE.replace("/ self.count", "/ (1 + self.count // 9)"), 2, "self.count"),
    ],
    "block": [
        (BLOCK_PREFIX + "(self, x): return x", 2, "should have forward(self, x, is_key, context)"),
        (BLOCK_PREFIX + "(self, x, is_key, context): return x[0]", 2, "shape should be that of x"),
        (BLOCK_PREFIX + "(self, x, is_key, context): return x + x.mean(1, True)", 2, "context.keep"),
    ],
    "network": [
        ("class component(nn.Module): ...", 2, "subclass of tabjepa.TableNetwork"),
        (edit_example_network({"settings.bins": "5"}), NETWORK_CLASS_LINE, "should be [M, bins]"),
        (edit_example_network({":context_rows]": ":]"}), NETWORK_CLASS_LINE, "lets test rows affect each other"),
        (
            edit_example_network({"x = x + self.col": "x = x + torch.rand(1) + self.col"}),
            NETWORK_CLASS_LINE,
            "in eval mode",
        ),
        (
            edit_example_network(
                {
                    "self.layers =": "self.shift = torch.rand(settings.width); self.layers =",
                    "x = x + self.col": "x = x + self.shift + self.col",
                }
            ),
            NETWORK_CLASS_LINE,
            "once saved and loaded",
        ),
    ],
}


@pytest.mark.parametrize(
    ("interface", "source", "expected_line", "expected_message"),
    [
        pytest.param(interface, *case, id=f"{interface}-{case[-1]}")
        for interface, cases in FAULTY_COMPONENTS.items()
        for case in cases
    ],
)
def test_faulty_component_fails_in_plan(tmp_path, monkeypatch, interface, source, expected_line, expected_message):
    monkeypatch.setattr("sys.path", list(sys.path))
    library_directory = tmp_path / "library"
    library_directory.mkdir()
    (library_directory / "elsewhere.py").touch()
    (tmp_path / "custom.py").write_text(IMPORT_LINE + source.replace("LIBRARY", repr(str(library_directory))))

    result = run_cli("plan", write_study_file(tmp_path, {"a": ARMS_BY_INTERFACE[interface]}))

    assert result.exit_code == 2, result.stderr
    assert len(result.stderr.splitlines()) == 1, result.stderr
    assert f"custom.py, line {expected_line}:" in result.stderr
    assert expected_message in result.stderr


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("prior.name=absent.py:table", "there is no file"),
        ("prior.name=custom.py:tabel", "custom.py has no function or class tabel; it has table"),
        ("prior.name=absent_package.priors:table", "absent_package is not installed"),
        ("prior={name: 'custom.py:table', args: {nosie: 1}}", "unexpected keyword argument 'nosie'"),
        ("prior.name=custom.py", "FILE.py:OBJECT"),
        ("optimizer={name: muon, args: {momentun: 1}}", "momentun"),
        ("objective.terms.value=custom.py:table", "a built-in loss is set by its weight"),
        ("stop.metric=latent_loss", "should be one of value_mse"),
        ("scoring.baselines=[{name: linear, args: {C: 2}}]", "unexpected keyword argument 'C'"),
        ("scoring.baselines=['custom.py:table']", "custom.py, line 1"),
        (
            f"model={{name: '{EXAMPLES_DIRECTORY}/network.py:Nano', "
            f"block: '{EXAMPLES_DIRECTORY}/block.py:ParallelBlock'}}",
            "no effect",
        ),
    ],
    ids=lambda value: value.partition("=")[0],
)
def test_invalid_name_or_argument_stops_submission_before_any_write(tmp_path, override, expected_message):
    (tmp_path / "custom.py").write_text("def table(rng, rows, features, classes, noise=0): ...")
    result = run_local_study(write_study_file(tmp_path, {"a": {}}), override)
    assert result.exit_code == 2
    assert not (tmp_path / "out").exists()
    assert expected_message in result.stderr
