"""Add a learner: REINFORCE on a stateless policy. Run directories, verification and ranking then work for it."""

import tempfile

import distrax
import jax
import jax.numpy as jnp

import jaxltl


class StatelessPolicy(jaxltl.Policy):
    logits: jax.Array

    def __call__(self, memory, view, agent):
        return distrax.Categorical(self.logits), memory


class ReinforceSettings(jaxltl.Settings):
    num_steps: int = jaxltl.static(20, low=1)  # One episode of Stag Hunt. Changing it recompiles.
    step_size: float = jaxltl.rate(10.0)  # Traced, so several values share one program.


class Reinforce(jaxltl.Learner):
    settings_type = ReinforceSettings

    def init_model(self, key):
        return jnp.zeros((len(self.learning), self.game.num_actions))

    def policies(self, model):
        return tuple(StatelessPolicy(logits) for logits in model)

    def learn(self, model, window, key, progress):
        # Both have the shape [time, environments, agents].
        actions, rewards = window.actions[..., self.learning], window.results.rewards[..., self.learning]
        scores = (jax.nn.one_hot(actions, self.game.num_actions) - jax.nn.softmax(model)).mean(axis=0)
        gradient = jnp.einsum("ea,eaj->aj", rewards.sum(axis=0), scores) / self.settings.num_envs
        return model + self.settings.step_size * gradient, -rewards.mean(axis=(0, 1))


if __name__ == "__main__":  # Or, from this directory: jaxltl run stag_hunt --algorithm custom_learner:Reinforce
    with tempfile.TemporaryDirectory() as output_directory:
        run = jaxltl.run("stag_hunt", Reinforce, seeds=2, out=output_directory)
        ranking = jaxltl.rank(run)
    print("Thresholds:", *(result["joint"]["verdict"] for result in run.results))
    print("Alpha-rank mass of each combination of", ranking.strategies, ranking.mass.round(2), sep="\n")
