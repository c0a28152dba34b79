"""The update rule of `reinforce`: one step of an Optax optimiser for each network."""

from typing import Any

import optax

from reinforce_jax.agents.learner import Clock, UpdateRule
from reinforce_jax.agents.state import State
from reinforce_jax.core.baselines import Baseline
from reinforce_jax.networks.policy import PolicyVariables


def make_optimizer_rule(optimizer: Any, baseline: Baseline, clock: Clock) -> UpdateRule:
    """Its `opt_state` is a pair: that of the policy, and that of a separate value network or None."""
    policy_optimizer = _Optimizer("optimizer", optimizer)
    value_optimizer = _Optimizer("The baseline's optimizer", baseline.critic.optimizer or optimizer)

    def init(trainable: PolicyVariables) -> tuple[Any, Any]:
        params, value_params, _ = trainable
        return policy_optimizer.init(params), None if value_params is None else value_optimizer.init(value_params)

    def apply(trainable: PolicyVariables, state: State, gradient: PolicyVariables) -> tuple[PolicyVariables, Any]:
        extra_args = {"env_steps": state.rounded_env_steps} if clock == "steps" else {}
        (params, value_params, _), (policy_state, value_state) = trainable, state.opt_state
        params, policy_state = policy_optimizer.step(params, gradient.params, policy_state, extra_args)
        if value_params is not None:
            value_params, value_state = value_optimizer.step(
                value_params, gradient.value_params, value_state, extra_args
            )
        return PolicyVariables(params, value_params), (policy_state, value_state)

    return UpdateRule(init, apply)


class _Optimizer:
    """A user's optimiser, with errors that name the argument it came from."""

    def __init__(self, name: str, optimizer: Any) -> None:
        if not all(callable(getattr(optimizer, method, None)) for method in ("init", "update")):
            raise ValueError(f"{name} is {optimizer!r}. Pass an Optax optimiser, such as optax.adam(1e-2).")
        if not isinstance(optimizer, optax.GradientTransformation):
            optimizer = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
        self._name, (self.init, self._update) = name, optax.with_extra_args_support(optimizer)

    def step(self, params: Any, gradient: Any, opt_state: Any, extra_args: dict) -> tuple[Any, Any]:
        try:
            updates, opt_state = self._update(gradient, opt_state, params, **extra_args)
        except AttributeError as error:
            if error.name not in optax.LookaheadParams._fields:
                raise
            raise ValueError(
                f"{self._name} uses optax.lookahead, which needs the parameters as a pair of fast and slow copies, "
                "but an agent has one copy. Pass the inner optimiser instead."
            ) from error
        except TypeError as error:
            if "required keyword-only argument" not in str(error):
                raise
            raise ValueError(
                f"{self._name} needs more than the gradient ({error}). REINFORCE's loss is a surrogate: its value "
                "does not measure the return. Use an optimiser that takes no `value`, such as optax.adam."
            ) from error
        return optax.apply_updates(params, updates), opt_state
