"""The settings that apply to a study as a whole. The settings of one arm are a `Recipe`."""

from typing import Annotated

from pydantic import Field, field_validator

from tabjepa.evaluation.scoring_settings import Contrast, ScoringSettings
from tabjepa.settings import Integer, NonNegativeFloat, NonNegativeInt, Number, PositiveInt, Seed, Settings
from tabjepa.study.search_space import TuningSettings

MAX_RUN_COUNT = 4_096


class NodeGroup(Settings):
    """A group of identical nodes that an autoscaler may start.

    Attributes:
        cpus: The number of CPUs of each node.
        gpus: The number of GPUs of each node.
        count: The maximum number of nodes in the group.
    """

    cpus: NonNegativeInt
    gpus: NonNegativeInt = 0
    count: Annotated[PositiveInt, Field(le=MAX_RUN_COUNT)] = 1


class ClusterSettings(Settings):
    """How a study uses the cluster. These settings change no result.

    Attributes:
        concurrent_runs: The maximum number of runs that train at a time. By default, as many as fit.
        prior_actors: The number of actors that generate tables, or of processes with `--local`. By default it follows
            from the spare CPUs, and is at least 2 on Ray.
        scorers: The number of scoring tasks at a time.
        retries: The number of restarts of a run in one submission, not counting those that reduce its memory use.
        wait_for_nodes: The seconds to wait for the cluster to grow large enough before the study is rejected.
        nodes: All the nodes that an autoscaler may start, as groups of `{cpus, gpus, count}`, since Ray does not
            report them. By default, resources are allocated for the nodes that are up.
        reuse_processes: Whether single-worker runs train in Tune's trial processes, which the next run reuses, instead
            of in a Ray Train `TorchTrainer`. This saves the process start-up of each run, for studies of many tiny
            runs. Tuning trials with one worker always reuse their processes.
    """

    concurrent_runs: PositiveInt | None = None
    prior_actors: Annotated[PositiveInt, Field(le=1_024)] | None = None
    scorers: Annotated[PositiveInt, Field(le=256)] = 1
    retries: NonNegativeInt = 3
    wait_for_nodes: NonNegativeFloat = 0.0
    nodes: tuple[NodeGroup, ...] = ()
    reuse_processes: bool = False


class CacheSettings(Settings):
    """The cache of generated tables, which all runs of a study share.

    Attributes:
        gigabytes: The maximum size of the cache. 0 disables it.
    """

    gigabytes: NonNegativeFloat = 2.0


class TrackingSettings(Settings):
    """Where a study is logged in MLflow.

    Attributes:
        uri: The address of a server, or the URI of a database. By default `MLFLOW_TRACKING_URI`, or else a SQLite
            database in the study directory.
        experiment: The name of the MLflow experiment.
        final_wait: The seconds to keep retrying an unreachable MLflow at the end of a submission.
    """

    uri: str | None = None
    experiment: Annotated[str, Field(min_length=1, max_length=200)] = "tabjepa"
    final_wait: NonNegativeFloat = 30.0


class VerdictSettings(Settings):
    """When the comparison of the arms is conclusive.

    Attributes:
        smallest_difference: The smallest difference that matters, in the contrast's metric. With it, two arms can be
            found equivalent.
        most_seeds: If set, seeds are added until the comparison is conclusive, up to this number.
    """

    smallest_difference: Annotated[Number, Field(gt=0)] | None = None
    most_seeds: Annotated[Integer, Field(ge=3, le=MAX_RUN_COUNT)] | None = None


class StudySettings(Settings):
    """The top-level keys that apply to the whole study. All other keys make up the recipes of the arms.

    Attributes:
        name: The name in the report and in MLflow. By default, that of the study file, or `study` for a dictionary.
        seeds: The seeds at which each arm runs. A seed determines a run's tables, masks and initial weights.
        workers: The number of data-parallel workers of each run, at most `prior.batch_size`. `--local` uses one.
        contrast: The primary comparison. The first one that is named before both of its arms have scores is kept.
        verdict: When the comparison is conclusive.
        scoring: The real tables and the protocol on which checkpoints are scored.
        tuning: The budget of each arm that has a `search`.
        cluster: How the study uses the cluster.
        cache: The cache of generated tables.
        tracking: Where the study is logged in MLflow.
    """

    name: Annotated[str, Field(min_length=1, max_length=200)]
    seeds: Annotated[tuple[Seed, ...], Field(min_length=1, max_length=MAX_RUN_COUNT)] = (0,)
    workers: Annotated[PositiveInt, Field(le=1_024)] = 1
    contrast: Contrast | None = None
    verdict: VerdictSettings = VerdictSettings()
    scoring: ScoringSettings = ScoringSettings()
    tuning: TuningSettings = TuningSettings()
    cluster: ClusterSettings = ClusterSettings()
    cache: CacheSettings = CacheSettings()
    tracking: TrackingSettings = TrackingSettings()

    @field_validator("seeds")
    @classmethod
    def _validate_unique_seeds(cls, seeds: tuple[int, ...]) -> tuple[int, ...]:
        if len(set(seeds)) < len(seeds):
            raise ValueError("lists a seed twice")
        return seeds
