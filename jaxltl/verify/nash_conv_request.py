"""The inputs of one measurement of NashConv."""

from collections.abc import Sequence
from typing import NamedTuple

from jax import Array

from jaxltl.game.game import BoolRewardWrapper
from jaxltl.game.profile import Profile
from jaxltl.verify.checks import Checks
from jaxltl.verify.exact.values import ExactResult
from jaxltl.verify.responder import ResponderOptions


class NashConvRequest(NamedTuple):
    """Several profiles whose NashConv is measured together.

    Attributes:
        game: The game.
        profiles: Profiles of one pytree structure.
        keys: One random key for each profile.
        checks: The verification settings.
        exact_results: One for each profile. Either all of them have values or none has.
        responder_options: The candidates for the best-response learner.
    """

    game: BoolRewardWrapper
    profiles: Sequence[Profile]
    keys: Sequence[Array]
    checks: Checks
    exact_results: Sequence[ExactResult]
    responder_options: ResponderOptions

    @property
    def has_model(self) -> bool:
        """Whether the profiles have exact values."""
        return self.exact_results[0].values is not None
