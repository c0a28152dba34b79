"""A `Policy` from the `network` and `baseline` arguments of an agent."""

from typing import Any

from reinforce_jax.core.baselines import Baseline
from reinforce_jax.environments.bound_environment import BoundEnvironment
from reinforce_jax.networks.adapters import adapt_network
from reinforce_jax.networks.base import BuiltInNetwork
from reinforce_jax.networks.policy import Policy
from reinforce_jax.networks.standard import MLP, Default


def make_policy(
    environment: BoundEnvironment,
    network: Any,
    baseline: Baseline,
    normalize_observations: bool | None,
    action_mask: str | None,
) -> tuple[Any, Policy]:
    """The network, defaulted and sized for `environment`, and the policy of it and the baseline's value function."""

    def fit_network(network: Any, outputs: str) -> Any:
        network = Default() if network is None else network
        if not isinstance(network, BuiltInNetwork):
            return network
        spaces = (environment.observation, environment.observation_spaces, environment.action_space)
        return network.for_spaces(*spaces, action_mask).clone(outputs=outputs)

    value_network = baseline.critic.network
    if normalize_observations is None:
        normalize_observations = network is None and value_network is None
    network = fit_network(network, "both" if baseline.value == "head" else "policy")
    return network, Policy(
        environment,
        adapt_network(network),
        value_head=baseline.value == "head",
        value_network=adapt_network(fit_network(value_network, "value")) if baseline.value == "network" else None,
        normalize_observations=normalize_observations,
        scale_bytes=isinstance(network, MLP) and isinstance(value_network, MLP | None),
        action_mask=action_mask,
    )
