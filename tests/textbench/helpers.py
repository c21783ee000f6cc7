"""A small suite with text, and the command that benchmarks it."""

from tests.text.reviews import TRAIN_LABELS, TRAIN_TABLE


def write_review_suite(parent_directory):
    """Write `suite/` with the classification "labels" and the regression "sums", and return its path."""
    suite_directory = parent_directory / "suite"
    suite_directory.mkdir()
    TRAIN_TABLE.assign(label=TRAIN_LABELS).to_csv(suite_directory / "text.csv", index=False)
    TRAIN_TABLE.assign(sum=TRAIN_LABELS + TRAIN_TABLE["size"] / 2).to_csv(suite_directory / "sum.csv", index=False)
    (suite_directory / "index.csv").write_text(
        "name,file,task,target,text_columns\n"
        "labels,text.csv,classification,label,review\n"
        "sums,sum.csv,regression,sum,\n"
    )
    return suite_directory


def make_benchmark_command(suite_directory, *options):
    """Return the arguments of a two-fold benchmark whose output directory is `out/` beside the suite."""
    paths = [f"--suite={suite_directory}", f"--out={suite_directory.parent / 'out'}"]
    return ["text", "benchmark", *paths, "--folds=2", "--features=12", *options]
