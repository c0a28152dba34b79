"""TSP and CVRP solving for user-supplied instances, with a trained policy."""

from reinforce_jax.routing.instances import Instance, Solution
from reinforce_jax.routing.io import read_instance, write_solution
from reinforce_jax.routing.plotting import draw_solution
from reinforce_jax.routing.solver import Solver, solve

__all__ = ["Instance", "Solution", "Solver", "draw_solution", "read_instance", "solve", "write_solution"]
