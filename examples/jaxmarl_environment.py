"""Give the agents of JaxMARL's MPE temporal goals: visit the east and the west, in opposite orders."""

import jax

import jaxltl


def label(step):
    """Return the atoms that hold after `step`."""
    x = step.state.p_pos[:, 0]
    return {"east_0": x[0] > 0.3, "west_0": x[0] < -0.3, "east_1": x[1] > 0.3, "west_1": x[1] < -0.3}


env = jaxltl.JaxMARLEnv("MPE_simple_spread_v3", label, horizon=25, num_agents=2, num_landmarks=2)
game = jaxltl.BoolRewardWrapper(env, {"agent_0": "F (east_0 & F west_0)", "agent_1": "F (west_1 & F east_1)"})

learner = jaxltl.learner("ippo", game, steps=600_000, early_reward=True)
state, curves = learner.train(jax.random.key(0))
print("Satisfaction at the end of training:", curves.satisfaction[-1])
