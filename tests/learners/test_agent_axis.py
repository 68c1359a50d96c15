"""Updates with agents as an array axis, against loops over agents and groups with unpadded shapes."""

import functools
import math
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from learner_games import RING_GAME, Ring, assert_trees_close, collect_uniform_window, make_zero_arrays, sample_arrays

import jaxltl
from jaxltl.utils.tree import tree_index
from jaxltl.verify.best_response import search_deviations

KEY = jax.random.key(0)
NUM_ENVS, NUM_STEPS, GAMMA, LAMBDA = 6, 5, 0.9, 0.8
SETTINGS = {"hidden": (4,), "activation": "tanh", "num_envs": NUM_ENVS, "num_steps": NUM_STEPS, "discount": GAMMA}
SEPARATE, ALL_SHARED, UNEQUAL = [[0], [1], [2]], [[0, 1, 2]], [[0, 2], [1]]
SCHEDULE = optax.linear_schedule(0.05, 0.01, 2)


@functools.cache
def get_window():
    assert len({monitor.num_states for monitor in RING_GAME.monitors}) == 3
    return collect_uniform_window(RING_GAME, NUM_ENVS, NUM_STEPS)


def make_share_setting(groups):
    if groups in (SEPARATE, ALL_SHARED):
        return groups == ALL_SHARED
    return [[RING_GAME.agents[agent] for agent in group] for group in groups if len(group) > 1]


def observe(views):
    """Return observations without the monitor state id, shape [time, batch, agents, features]."""
    return jax.vmap(jax.vmap(lambda view: view.observations[:, :-1]))(views)


def apply_reference_network(params, agent, member, features, monitors, global_features=None):
    """Evaluate the network of one member of a group, which is None if no agents share parameters."""
    layer, head = params["params"]["torso"]["input_layer"], params["params"]["Dense_0"]
    bias, embeddings = (layer[name] if member is None else layer[name][member] for name in ("bias", "monitor"))
    hidden = features @ layer["kernel"][:-1] + bias + embeddings[: RING_GAME.monitors[agent].num_states][monitors]
    if "global_kernel" in layer:
        hidden += global_features @ layer["global_kernel"]
    return jnp.tanh(hidden) @ head["kernel"] + head["bias"]


def run_reference_updates(compute_loss, groups, params, optimizer, num_steps):
    """Update each group in turn on the mean of its agents' gradients. Returns stacked parameters and mean losses."""
    new_params, losses = [], {}
    for index, group in enumerate(groups):

        def take_step(carry, _, index=index, group=group):
            members = enumerate(group) if groups != SEPARATE else [(None, group[0])]
            results = [jax.value_and_grad(compute_loss)(carry[0], index, agent, member) for member, agent in members]
            gradient = jax.tree.map(lambda *leaves: sum(leaves) / len(group), *(grads for _, grads in results))
            updates, state = optimizer.update(gradient, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), [loss for loss, _ in results]

        initial = tree_index(params, index)
        (final, _), group_losses = jax.lax.scan(take_step, (initial, optimizer.init(initial)), length=num_steps)
        new_params.append(final)
        losses.update(zip(group, map(jnp.mean, group_losses), strict=True))
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *new_params), jnp.array([losses[i] for i in range(3)])


def compute_reference_ppo_loss(old_params, window, params, group, agent, member):
    """Compute the loss of `ippo_cer` or `mappo_cer` over the whole window."""
    views, done, actions = window.views_and_last, window.results.done, window.actions[..., agent]
    relabel = jax.vmap(functools.partial(jaxltl.relabel, RING_GAME.monitors[agent]), -1, -1)
    variants = relabel(views.monitors[0, :, agent], window.results.letters[..., agent], done)
    monitors = jnp.concatenate([variants.states, variants.next_states[:, -1:]], axis=1)
    one_hots = [jax.nn.one_hot(views.env_state, 4), jax.nn.one_hot(views.monitors, RING_GAME.monitor_table.max_states)]
    global_features = jnp.concatenate([array.reshape(NUM_STEPS + 1, NUM_ENVS, -1) for array in one_hots], axis=-1)
    inputs, num_actions = (agent, member, observe(views)[:, :, agent], monitors), RING_GAME.action_counts[agent]

    def evaluate(params):
        log_probs = jax.nn.log_softmax(apply_reference_network(params.actor, *inputs)[:, :-1, :, :num_actions])
        values = apply_reference_network(params.critic, *inputs, global_features)[..., 0]
        entropy = -(jnp.exp(log_probs) * log_probs).sum(axis=-1)
        return (log_probs * jax.nn.one_hot(actions, num_actions)).sum(axis=-1), entropy, values[:, :-1], values[:, 1:]

    old_log_probs, _, old_values, next_values = evaluate(tree_index(old_params, group))
    deltas, advantages = variants.rewards + GAMMA * ~done * next_values - old_values, [0.0]
    for t in reversed(range(NUM_STEPS)):
        advantages.insert(0, deltas[:, t] + GAMMA * LAMBDA * ~done[t] * advantages[0])
    advantages = jnp.stack(advantages[:-1], axis=1)
    log_probs, entropy, values, _ = evaluate(params)
    ratio, targets = jnp.exp(log_probs - old_log_probs), old_values + advantages
    surrogate = jnp.minimum(ratio * advantages, jnp.clip(ratio, 0.8, 1.2) * advantages)
    clipped_values = jnp.clip(values, old_values - 0.2, old_values + 0.2)
    losses = -surrogate - 0.06 * entropy + 0.25 * jnp.maximum((values - targets) ** 2, (clipped_values - targets) ** 2)
    return losses.mean(where=jnp.broadcast_to(variants.mask[:, None], losses.shape))


def make_reference_adam(learning_rate, beta2, epsilon):
    return optax.chain(optax.clip_by_global_norm(0.5), optax.adam(learning_rate, b2=beta2, eps=epsilon))


def check_update(params, actual, expected):
    """Compare the (parameters, losses) after an update, which must have changed every leaf."""
    assert all(jax.tree.leaves(jax.tree.map(lambda old, new: np.abs(new - old).max() > 1e-4, params, expected[0])))
    assert_trees_close(actual, expected, rtol=1e-4, atol=2e-5)


@pytest.mark.expensive
@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "groups", "optimizer"),
    [
        pytest.param("ippo_cer", SEPARATE, SCHEDULE, id="separate-schedule"),
        pytest.param("mappo_cer", ALL_SHARED, optax.sgd(0.1, momentum=0.5), id="all_shared-momentum"),
        pytest.param("ippo_cer", UNEQUAL, optax.sgd(0.1), id="unequal_groups-sgd"),
    ],
)
def test_ppo_update_matches_loop_over_agents(algorithm, groups, optimizer):
    options = {"share_parameters": make_share_setting(groups), "optimizer": optimizer}
    learner = jaxltl.learner(algorithm, RING_GAME, epochs=2, minibatches=1, gae_lambda=LAMBDA, **SETTINGS, **options)
    model = make_zero_arrays(jax.eval_shape(learner.init_model, KEY))
    params = jax.tree.map(lambda leaf: leaf / 2, sample_arrays(model.params))
    reference_optimizer = make_reference_adam(SCHEDULE, 0.99, 1e-5) if optimizer is SCHEDULE else optimizer

    @jax.jit
    def update_reference(params, window):
        compute_loss = functools.partial(compute_reference_ppo_loss, params, window)
        return run_reference_updates(compute_loss, groups, params, reference_optimizer, num_steps=2)

    new_model, losses = jax.jit(learner.learn)(model.replace(params=params), get_window(), KEY, 0.0)
    check_update(params, (new_model.params, losses.total), update_reference(params, get_window()))


def compute_reference_q_loss(target_params, batch, params, group, agent, member):
    """Compute the one-step loss of `iql_cer`, or of `pr2_iql_cer` if the head has an output for each joint action."""
    sequences, counts = tree_index(batch.agents, agent), RING_GAME.action_counts
    inputs, actions = (agent, member, observe(batch.views)[:, :, agent], sequences.monitors), batch.actions[..., agent]
    online, target = (apply_reference_network(p, *inputs) for p in (params, tree_index(target_params, group)))
    if online.shape[-1] == 3:
        taken = (online * jax.nn.one_hot(actions, 3)).sum(axis=-1)
        next_values = (target * jax.nn.one_hot(online[..., : counts[agent]].argmax(axis=-1), 3)).sum(axis=-1)
    else:
        first, second = (other for other in range(3) if other != agent)
        opponent_index = batch.actions[..., first] + counts[first] * batch.actions[..., second]
        taken = (online * jax.nn.one_hot(9 * actions + opponent_index, 27)).sum(axis=-1)
        target = target.reshape(*actions.shape, 3, 9)[..., : counts[agent], : math.prod(counts) // counts[agent]]
        next_values = (jax.nn.softmax(target) * target).sum(axis=-1).max(axis=-1)
    errors = taken[:-1] - sequences.rewards[:-1] - GAMMA * ~batch.done[:-1] * next_values[1:]
    return jnp.mean(errors**2, where=sequences.mask[:-1])


@functools.cache
def sample_replay_batch():
    learner = jaxltl.learner("iql_cer", RING_GAME, buffer_size=60, **SETTINGS)

    @jax.jit
    def add_and_sample(replay, window):
        variants = jax.vmap(lambda agent: learner.variants(window, agent, KEY))(jnp.arange(3))
        return replay.add(window, variants).sample(KEY, 32, 3, 0)

    return add_and_sample(make_zero_arrays(jax.eval_shape(learner.init_model, KEY).replay), get_window())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "groups", "optimizer"),
    [
        pytest.param("pr2_iql_cer", SEPARATE, None, id="separate-default"),
        pytest.param("iql_cer", ALL_SHARED, optax.sgd(0.1), id="all_shared-sgd"),
        pytest.param("iql_cer", UNEQUAL, optax.sgd(0.1), id="unequal_groups-sgd"),
    ],
)
def test_q_update_matches_loop_over_agents(algorithm, groups, optimizer):
    options = {"share_parameters": make_share_setting(groups), "optimizer": optimizer}
    learner = jaxltl.learner(algorithm, RING_GAME, q_lambda=0, **SETTINGS, **options)
    networks = make_zero_arrays(jax.eval_shape(learner.init_model, KEY).agents)
    params, target = sample_arrays((networks.params, networks.target))
    reference_optimizer = optimizer or make_reference_adam(2e-3, 0.999, 1e-8)

    @jax.jit
    def update_reference(params, target, batch):
        compute_loss = functools.partial(compute_reference_q_loss, target, batch)
        return run_reference_updates(compute_loss, groups, params, reference_optimizer, num_steps=1)

    batch = sample_replay_batch()
    networks, losses = jax.jit(learner.update_networks)(networks.replace(params=params, target=target), batch, 0.0)
    check_update(params, (networks.params, losses.total), update_reference(params, target, batch))


@pytest.mark.parametrize("groups", [SEPARATE, ALL_SHARED, UNEQUAL], ids=str)
def test_each_policy_reads_parameters_of_its_group_and_member(groups):
    learner = jaxltl.learner("ippo", RING_GAME, share_parameters=make_share_setting(groups), averaging=0, **SETTINGS)
    model, views = sample_arrays(jax.eval_shape(learner.init_model, KEY)), get_window().views

    @jax.jit
    def compute_log_probs(model, views):
        policies = dict(zip(RING_GAME.agents, learner.policies(model), strict=True))
        actual = [
            jax.vmap(jax.vmap(lambda view, joint=joint: joint.act(joint.initial_memory(RING_GAME), view)[0]))(views)
            for joint in (learner.make_behavior_policy(model, 0.0), jaxltl.Profile.from_policies(policies))
        ]
        logits = {}
        for index, group in enumerate(groups):
            for member, agent in enumerate(group):
                inputs = (
                    None if groups == SEPARATE else member,
                    observe(views)[:, :, agent],
                    views.monitors[..., agent],
                )
                logits[agent] = apply_reference_network(tree_index(model.params.actor, index), agent, *inputs)
        return actual, [jax.nn.log_softmax(logits[i][..., :count]) for i, count in enumerate(RING_GAME.action_counts)]

    actual, expected = jax.device_get(compute_log_probs(model, views))
    for log_probs in actual:
        for agent, count in enumerate(RING_GAME.action_counts):
            np.testing.assert_allclose(log_probs[:, :, agent, :count], expected[agent], atol=1e-5)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ([["agent_0"]], "at least two agents"),
        ([["agent_0", "agent_1"], ["agent_1", "agent_2"]], "disjoint groups"),
        ([["agent_0", "agent_9"]], "unknown agent 'agent_9'"),
    ],
)
def test_invalid_parameter_groups_are_refused(setting, message):
    with pytest.raises(jaxltl.UsageError, match=message):
        jaxltl.learner("ippo", RING_GAME, share_parameters=setting)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("mappo_cer_is", {"num_envs": 32, "num_steps": 8, "minibatches": 2, "learning_rate": 0.02}),
        ("iql_cer", {"buffer_size": 4096, "learning_rate": 0.01}),
    ],
)
def test_agents_with_shared_parameters_learn_opposite_goals(algorithm, settings):
    # The agents have equal observations and isomorphic monitors, but must end in opposite cells.
    goals = {"agent_0": "F (far_0 & F (home_0 & terminal))", "agent_1": "F (home_1 & F (far_1 & terminal))"}
    game = jaxltl.BoolRewardWrapper(Ring((3, 3), horizon=5), goals)
    learner = jaxltl.learner(algorithm, game, share_parameters=True, hidden=(32,), steps=100_000, **settings)
    state, curves = learner.train(KEY)
    assert (curves.satisfaction[-1] > 0.9).all()
    heads = [policy.params["params"]["Dense_0"] for policy in learner.policies(state.model)]
    jax.tree.map(np.testing.assert_array_equal, *heads)


@pytest.mark.parametrize(
    ("algorithm", "settings"), [("ippo_cer", {}), ("iql_cer", {"share_parameters": True})], ids=["ppo", "q_learning"]
)
def test_program_size_is_nearly_independent_of_agent_count(algorithm, settings):
    def count_operations(num_agents):
        env = Ring((3,) * num_agents)
        goals = {agent: f"F (home_{index} & X home_{index})" for index, agent in enumerate(env.agents)}
        learner = jaxltl.learner(algorithm, jaxltl.BoolRewardWrapper(env, goals), **settings)
        lowered = jax.jit(learner.update).lower(jax.eval_shape(learner.init, KEY))
        return len(re.findall(r"\bstablehlo\.\w+", lowered.as_text()))

    assert count_operations(16) <= 1.3 * count_operations(2)


@pytest.mark.slow
def test_deviation_search_traces_training_once_for_all_agents():
    learner = jaxltl.learner("ippo", RING_GAME, minibatches=1, restart_probability=0, **SETTINGS)
    profile, checks = sample_arrays(learner.profile_shapes()), jaxltl.Checks(search_episodes=64, search_family="own")
    baselines, learners = [np.zeros((64, 3), bool)], [learner.replace(settings=learner.settings.replace(steps=60))]
    with mock.patch.object(jaxltl.Learner, "update", autospec=True, side_effect=jaxltl.Learner.update) as update:
        (deviations,) = search_deviations(RING_GAME, [profile], [KEY], baselines, learners, checks, [0, 1, 2])
    assert update.call_count == 1
    for agent, monitor in enumerate(RING_GAME.monitors):
        # Two small updates leave each response near the policy of its agent, from which it started.
        response, original = deviations[agent].policy.policy, profile[RING_GAME.agents[agent]]
        assert len(response.params["params"]["torso"]["input_layer"]["monitor"]) == monitor.num_states
        assert_trees_close(response.params, original.params, atol=0.05)
