"""The built-in networks. Each is a Flax Linen module for one observation, sized from the environment's spaces."""

from reinforce_jax.networks.attention import Attention
from reinforce_jax.networks.spatial import SpatialAttention
from reinforce_jax.networks.standard import CNN, MLP, Default, Recurrent

__all__ = ["CNN", "MLP", "Attention", "Default", "Recurrent", "SpatialAttention"]
