"""Adapter from a PettingZoo `ParallelEnv` to `Env`. The modules that a worker process imports do not import JAX."""
