"""The published hyperparameters that all `reference` presets share."""

import jaxltl

PPO = jaxltl.PPOSettings(
    discount=0.99,
    restart_probability=0.0,
    late_restarts=0.0,
    early_reward=False,
    hidden=(64, 64),
    activation="tanh",
    embed_monitor=False,
    epochs=4,
    minibatches=4,
    learning_rate=3e-4,
    learning_rate_decay=1.0,
    entropy_weight=0.01,
    entropy_decay=1.0,
    decay="linear",
    averaging=0.0,
    adam_beta2=0.999,
    max_grad_norm=0.5,
    gae_lambda=0.95,
    clip=0.2,
    value_weight=0.5,
    normalise_advantages=True,
    advantage_variance_epsilon=1e-8,
    counterfactual_variants=None,
    mixed_reward_replay=True,
)

IQL = jaxltl.QSettings(
    discount=0.99,
    restart_probability=0.0,
    hidden=(64, 64),
    recurrent=True,
    activation="tanh",
    embed_monitor=False,
    buffer_size=25_000,
    replay_sampling="sequences",
    counterfactual_variants=None,
    mixed_reward_replay=True,
    learning_starts=1024,
    gradient_steps=4,
    burn_in=16,
    learning_rate=3e-4,
    learning_rate_decay=1.0,
    max_grad_norm=0.5,
    q_lambda=0.0,
    target_interval=25,
    target_rate=1.0,
    epsilon_start=1.0,
    epsilon_end=0.05,
    epsilon_fraction=0.5,
)


def make_reference_preset(
    learners: tuple[jaxltl.Settings, ...],
    search_rounds: int,
    steps_per_round: int,
    search_episodes: int,
    env: jaxltl.Env | None = None,
) -> jaxltl.Preset:
    """Build a task's `reference` preset: five seeds, no time features, and the published verification.

    Args:
        learners: The published settings of each learner family. The search uses the family that trained the profile.
        search_rounds: Number of training rounds of the search.
        steps_per_round: Environment steps in each round.
        search_episodes: Evaluation episodes of the search.
        env: The published environment, if it differs from the task's.
    """
    checks = jaxltl.Checks(
        episodes=1000,
        delta=0.05,
        satisfaction_method="sampled",
        satisfaction_interval="hoeffding",
        nash_method="search",
        search_steps=search_rounds * steps_per_round,
        search_rounds=search_rounds,
        search_episodes=search_episodes,
        search_family="published",
    )
    return jaxltl.Preset(
        seeds=5,
        env=env,
        game=jaxltl.GameOptions(observe_time=False, negate_upper_bounds=False),
        learners=learners,
        checks=checks,
    )
