"""Fine-tuning, through `tabjepa finetune` and through `finetune_checkpoint`."""

from unittest import mock

import numpy as np
import pandas as pd

from tabjepa import TabJEPAClassifier
from tabjepa.finetuning import pipeline
from tabjepa.finetuning.holdout import measure_loss_reduction
from tabjepa.model.checkpoint_config import DEFAULT_CHECKPOINT_DIRECTORY, locate_checkpoint, read_checkpoint_config
from tabjepa.storage import Location
from tests.support.helpers import kill_at_write, make_tiny_recipe, read_all_files, run_cli, train_in_directory


def make_table(row_count):
    """Return a table whose column `noise` cannot be predicted from the others."""
    rng = np.random.default_rng(0)
    sizes = rng.permutation(row_count) + 0.5
    kinds = [f"k{int(14 * size / row_count)}" for size in sizes]
    return pd.DataFrame({"size": sizes, "noise": rng.standard_normal(row_count), "kind": kinds})


def test_improved_checkpoint_is_kept_and_training_resumes_after_kill(tmp_path):
    train_in_directory(tmp_path / "weak", make_tiny_recipe(stop={"max_steps": 1}, prior={"rows": [64, 64]}))
    original = tmp_path / "weak/final"
    finetuned = tmp_path / "finetuned"
    resumed = tmp_path / "resumed"
    features = pd.DataFrame(np.random.default_rng(0).standard_normal((600, 2)), columns=["a", "b"])
    labels = features["a"] + features["b"] > 0
    features.assign(label=np.where(labels, "up", "down"))[:400].to_csv(tmp_path / "train.csv", index=False)
    command = ["finetune", tmp_path / "train.csv", "--target=label", "--checkpoint", original]
    command += ["--steps=150", "--learning-rate=0.01"]

    def measure_true_class_probability(checkpoint):
        probabilities = TabJEPAClassifier(checkpoint).fit(features[:400], labels[:400]).predict_proba(features[400:])
        return probabilities[np.arange(200), labels[400:].astype(int)].mean()

    assert "is the fine-tuned checkpoint" in run_cli(*command, "--out", finetuned).stdout
    assert measure_true_class_probability(finetuned) > measure_true_class_probability(original) + 0.1
    assert read_checkpoint_config(finetuned).prior == read_checkpoint_config(original).prior
    assert "exists already" in run_cli(*command, "--out", finetuned).stderr

    with kill_at_write(4, "resume"):
        run_cli(*command, "--out", resumed)
    assert "step 25:" not in run_cli(*command, "--out", resumed).stderr
    assert read_checkpoint_config(resumed) == read_checkpoint_config(finetuned)
    assert not list(tmp_path.glob("*.finetuning"))


def test_original_is_kept_without_significant_loss_reduction(tmp_path):
    make_table(100).to_csv(tmp_path / "train.csv", index=False)

    result = run_cli("finetune", tmp_path / "train.csv", "--target=noise", "--steps=3", "--out", tmp_path / "out")

    assert "is the original" in result.stdout, result.stderr
    expected_contents = sorted(read_all_files(DEFAULT_CHECKPOINT_DIRECTORY).values())
    assert sorted(read_all_files(tmp_path / "out").values()) == expected_contents


def test_table_with_too_few_rows_is_rejected(tmp_path):
    make_table(30).to_csv(tmp_path / "train.csv", index=False)
    result = run_cli("finetune", tmp_path / "train.csv", "--target=noise", "--out", tmp_path / "out")
    assert "needs 64 different rows" in result.stderr


def test_rows_shared_by_two_tables_are_held_out_of_both_and_count_once(tmp_path):
    table = make_table(100)[["size", "noise"]].astype({"size": int}).assign(other=np.arange(100) / 4)
    tables = {"original": table, "reordered": table.astype(float)[::-1].iloc[:, ::-1]}
    output_directory = Location.from_address(tmp_path / "out")

    with (
        mock.patch.object(pipeline, "make_real_table", wraps=pipeline.make_real_table) as make_real_table,
        mock.patch.object(pipeline, "measure_loss_reduction", wraps=measure_loss_reduction) as measure,
    ):
        pipeline.finetune_checkpoint(tables, "noise", output_directory, steps=1, learning_rate=0.01)

    first_targets, second_targets = (set(call.args[0][:, -1]) for call in make_real_table.call_args_list)
    assert len(first_targets) == 75
    assert first_targets == second_targets
    # Both measurements use the same two checkpoints, since each fine-tuning would have a standard error of its own.
    splits = measure.call_args.args[0]
    checkpoints = (locate_checkpoint("default-1"), locate_checkpoint("default-2"))
    on_both_tables = measure_loss_reduction(splits, *checkpoints)
    on_one_table = measure_loss_reduction(splits[:1], *checkpoints)
    assert on_both_tables.standard_error > 0.8 * on_one_table.standard_error
