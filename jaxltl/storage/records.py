"""The JSON files of a run directory as typed records. A field's stored key is its name, or its `name=`."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypedDict

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from jaxltl.game.behavior import Behavior
from jaxltl.game.goals import Goal, parenthesize_stored_goal
from jaxltl.game.identity import GameIdentity, GoalIdentity
from jaxltl.storage.certificate_records import FamilyCertificate
from jaxltl.storage.migrations import add_missing_settings
from jaxltl.storage.synthesis_record import SynthesisRecord
from jaxltl.verify.checks import Checks
from jaxltl.verify.intervals import Verdict

SOLVED = "solve"
"""The label of a profile that was computed from the exact model."""
SYNTHESIZED = "synthesize"
"""The label of the profile that rational synthesis returned."""


class AgentSatisfaction(Struct):
    """One agent's entries of `Satisfaction`. `hoeffding` is the interval [low, high]."""

    estimate: float
    low: float
    high: float
    verdict: Verdict
    method: str
    threshold: float
    margin: float
    sampled: float
    hoeffding: list[float]


class JointOutcome(Struct):
    """The number of `episodes` in which exactly the agents in `succeeded` met their goals."""

    succeeded: list[str]
    episodes: int


class JointRecord(Struct):
    """The verdict on all thresholds at once, and `Satisfaction.joint_margin` as `margin`."""

    verdict: Verdict
    episodes: int
    outcomes: list[JointOutcome]
    exclusive_violations: int
    note: str | UnsetType = UNSET
    margin: float | UnsetType = UNSET


class AgentSubgameGain(Struct):
    """One agent's entries of `SubgameGains`."""

    gain: float
    low: float
    high: float
    is_upper_bound: bool


class AgentGain(Struct):
    """One agent's best-response value, and its gain from deviating, which lies in [low, high].

    `subgame` is UNSET if `NashConv.subgame` was None, or if the stored file lacks it. If the agent is in
    a `team`, the values are those of the team's joint deviation, which counts once in NashConv. `low_source` and
    `high_source` are its entries of `NashConv.gain_low_sources` and `gain_high_sources`, if the file has them.
    """

    best_response: float
    gain: float
    low: float
    high: float
    low_source: str | UnsetType = UNSET
    high_source: str | UnsetType = UNSET
    subgame: AgentSubgameGain | UnsetType = UNSET
    team: str | UnsetType = UNSET


class NashConvRecord(Struct):
    """The stored fields of `NashConv`."""

    low: float
    high: float
    method: str
    verdict: Verdict
    epsilon: float
    note: str
    agents: dict[str, AgentGain]


class AtomFrequency(Struct):
    """The fractions of episodes and of steps in which an atom held."""

    episodes: float
    steps: float


class MonitorEnding(Struct):
    """The fraction `share` of episodes that ended in a monitor state."""

    state: int
    meaning: str
    share: float


class DiagnosisRecord(Struct):
    """The stored fields of `Diagnosis`."""

    episodes: int
    mean_length: float
    timeouts: float
    atoms: dict[str, AtomFrequency]
    endings: dict[str, list[MonitorEnding]]
    best_response: dict[str, float] | None


class SeedRecord(Struct, kw_only=True):
    """The fields that every seed's record has. A field is UNSET if the stored file lacks it.

    Attributes:
        full_information: Whether the verdicts are about the full-information game.
        profile_sha256: The digest of the profile that was verified. It is set only inside a verdict file.
    """

    algorithm: str
    label: str
    rates: dict[str, float]
    seed: int
    steps: int
    full_information: bool | UnsetType = UNSET
    profile_sha256: str | UnsetType = UNSET


class FailedRecord(SeedRecord, kw_only=True):
    """A seed without verdicts. `failed` is the reason."""

    failed: str


class VerifiedRecord(SeedRecord, kw_only=True):
    """A seed's verdicts. `nash_conv` is None if it was not checked.

    `cooperative_mean` is the highest possible mean satisfaction. It is set if a certified equilibrium is far below it.
    """

    satisfaction: Annotated[dict[str, AgentSatisfaction], Meta(min_length=1)]
    joint: JointRecord
    nash_conv: NashConvRecord | None
    diagnosis: DiagnosisRecord | UnsetType = UNSET
    cooperative_mean: float | UnsetType = UNSET

    @property
    def notes(self) -> list[str]:
        """The distinct notes on the verdicts."""
        notes = [self.joint.note, self.nash_conv.note if self.nash_conv else ""]
        if self.cooperative_mean is not UNSET:
            notes.append(
                "the equilibrium is far worse than what is possible, since cooperating agents reach a mean "
                f"satisfaction of {self.cooperative_mean:.3f}; `jaxltl synthesize` searches for a better equilibrium"
            )
        return list(dict.fromkeys(note for note in notes if isinstance(note, str) and note))

    @property
    def subgame_gains(self) -> dict[str, AgentSubgameGain]:
        """The largest gain in any subgame, by agent. It is empty unless every agent has one."""
        agents = self.nash_conv.agents if self.nash_conv else {}
        gains = {agent: gain.subgame for agent, gain in agents.items() if gain.subgame is not UNSET}
        return gains if gains.keys() == self.satisfaction.keys() else {}


type Record = VerifiedRecord | FailedRecord


def select_record_type(content: Mapping[str, Any]) -> type[Record]:
    """Return the type of a seed's record, given its JSON object."""
    return FailedRecord if "failed" in content else VerifiedRecord


def parse_record(content: Mapping[str, Any]) -> Record:
    """Convert an entry of `Run.results` to its typed record."""
    return msgspec.convert(content, select_record_type(content))


class ResultsDocument(Struct):
    """results.json. It is derived from the verdict files, so `runs` is compared with them and never interpreted."""

    task: str
    preset: str
    checks: dict[str, Any]
    runs: list[dict[str, Any]]
    synthesis: SynthesisRecord | UnsetType = UNSET
    certification: FamilyCertificate | UnsetType = UNSET


class TaskFileRecord(TypedDict):
    """The parsed `content` of a task file, and the directory that it was in."""

    content: dict[str, Any]
    folder: str


class GoalRecord(Struct):
    """An agent's goal, and its monitor as `Monitor.numbering_fingerprint` gives it."""

    formula: str
    threshold: float
    strict: bool
    state_numbering: str
    fingerprint: dict[str, Any]
    is_upper_bound: bool = False

    def to_goal(self) -> Goal:
        """Return the goal, with its formula as text."""
        return Goal(self.formula, self.threshold, self.strict, self.is_upper_bound)


class TrainingConfigRecord(Struct):
    """An algorithm with one combination of swept `rates`. `source` is its `module:attribute`, if it has one."""

    algorithm: str
    built_in: bool
    source: str
    network: str | None
    rates: dict[str, float]
    settings: dict[str, Any]


class Manifest(Struct, kw_only=True):
    """run.json. Game options and checks that the file lacks get their values from `migrations`.

    Attributes:
        env_overrides: The fields of `env` that differed from those of the preset. None if the file lacks it.
        behavior: The summary of the environment's behavior. None if the file lacks it.
        teams: The members of each team, by team name.
        is_synthesized: Whether `jaxltl synthesize` wrote the run.
    """

    task: str
    task_is_installed: bool
    task_file: TaskFileRecord | None
    preset: str
    seeds: Annotated[list[int], Meta(min_length=1)]
    versions: dict[str, str]
    env_type: str
    env: dict[str, Any]
    horizon: int
    game: dict[str, Any]
    configs: dict[str, TrainingConfigRecord] = msgspec.field(name="arms")
    checks: dict[str, Any]
    goals: Annotated[dict[str, GoalRecord], Meta(min_length=1)]
    env_overrides: list[str] | None = None
    behavior: Behavior | None = None
    teams: dict[str, list[str]] = {}
    is_synthesized: bool = False

    def __post_init__(self) -> None:
        self.game = add_missing_settings("game", self.game)
        self.checks = add_missing_settings("checks", self.checks)
        if self.task_file and "goals" in self.task_file["content"]:
            self.task_file["content"]["goals"] = parenthesize_stored_goal(self.task_file["content"]["goals"])
        for goal in self.goals.values():
            goal.formula = parenthesize_stored_goal(goal.formula)
        for field in dataclasses.fields(Checks):
            if field.name not in self.checks:
                raise ValueError(f"Object missing required field `{field.name}` - at `$.checks`")

    @property
    def labels(self) -> list[str]:
        """The labels under which profiles are stored."""
        return list(self.configs or [SYNTHESIZED if self.is_synthesized else SOLVED])

    @property
    def identity(self) -> GameIdentity:
        """The identity of the run's game."""
        goals = {
            agent: GoalIdentity(goal.formula, goal.state_numbering, goal.fingerprint)
            for agent, goal in self.goals.items()
        }
        atom_sources = self.task_file["content"].get("atoms", {}) if self.task_file else {}
        return GameIdentity(
            self.env_type, self.env, self.horizon, self.game, goals, atom_sources, self.behavior, self.teams
        )


@dataclasses.dataclass(frozen=True)
class SuiteEntry:
    """One algorithm on one task. `reason` explains the status `skipped` (not applicable) or `failed`."""

    task: str
    algorithm: str
    status: Literal["waiting", "done", "skipped", "failed"]
    reason: str = ""


class SuiteIndex(Struct):
    """suite.json. It lists the run directory of each task that has an applicable algorithm, and every entry."""

    run_directories: list[str] = msgspec.field(name="folders")
    cells: list[SuiteEntry]


class StageSeconds(TypedDict):
    """The seconds spent in each stage."""

    compiling: float
    training: float
    verifying: float


class TimingsRecord(Struct):
    """One process's timings file. `seconds` is by algorithm."""

    seconds: dict[str, StageSeconds]
