"""The stored form of certificates that hold for many profiles at once."""

from msgspec import Struct

from jaxltl.verify.intervals import Verdict

CERTIFICATION = "certification.json"


class SeedCertificate(Struct):
    """One profile's verdict on all its thresholds, and its joint margin."""

    label: str
    seed: int
    verdict: Verdict
    margin: float


class FamilyCertificate(Struct):
    """Verdicts from Hoeffding intervals, with `delta` divided among `profile_count` profiles and then their agents."""

    delta: float
    profile_count: int
    seeds: list[SeedCertificate]


class SuiteCertification(Struct):
    """certification.json: each task's verdicts, corrected for the profiles of all tasks."""

    tasks: dict[str, FamilyCertificate]
