"""`Policy` and `load`: an actor with trained weights."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float32, PyTree

from popjax.backends.host.worker_pool import keep_worker_pool
from popjax.config.resolution import resolve_settings
from popjax.config.settings import NETWORK_SETTINGS, Settings, merge_env_options, normalize_keys
from popjax.envs.registry import ENVS
from popjax.envs.resolution import describe_env, make_task
from popjax.envs.task import Task
from popjax.evaluation.evaluator import Evaluator
from popjax.evaluation.result import Result
from popjax.policies import Conv, Normalized, Sampled, factory
from popjax.policies.actor import Actor, ActorOutput, ActorState
from popjax.policies.network_actor import LegacyEncoded, NetworkActor, unwrap_policy
from popjax.registry import CUSTOM
from popjax.storage import archive_file
from popjax.storage.files import PathLike
from popjax.storage.policy_file import PolicyRecord, find_policy_file, read_policy, write_policy
from popjax.types import EnvLike, NamedArrays, PolicyLike, RawObservation
from popjax.utils.threads import run_in_thread
from popjax_envs.codec import Codec

TASK_SETTINGS = "max_steps", "test_episodes", "hang_seconds", "env_options", "randomize"
"""The common settings that a policy keeps for its evaluation, in addition to its environment's options."""


@jax.jit(static_argnums=0)
def _act(actor: Actor, arrays: NamedArrays, state: ActorState, inputs: Array) -> ActorOutput:
    return actor.act(arrays, state, inputs)


class Policy:
    """A network or a program graph with its weights, and the settings of the task that it was trained on.

    `popjax.load` and `Run.policy` return one.

    Attributes:
        network: The `policy` argument of `popjax.evaluate`, together with `weights[None]`.
        weights: One flat vector, which ends with the normalization statistics if there are any.
        settings: The settings of the network and of the test episodes.
    """

    def __init__(
        self,
        settings: Settings,
        network: PolicyLike,
        actor: Actor,
        weights: ArrayLike,
        codec: Codec | None = None,
    ) -> None:
        names = {"env", *NETWORK_SETTINGS, *TASK_SETTINGS}
        if entry := ENVS.find_entry(settings.env):
            names |= entry.options.model_fields.keys() - entry.training_options
        self.settings = {name: value for name, value in settings.to_dict().items() if name in names}
        self.network, self.actor, self.codec = network, actor, codec
        # The round trip makes the weights equal to those that its file would give.
        self.weights = actor.deserialize_weights(actor.serialize_weights(np.asarray(weights, np.float32)))
        self._actor_state: Any = None

    @functools.cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        """The weights by name, as the policy file stores them."""
        return self.actor.serialize_weights(self.weights)

    @functools.cached_property
    def _device_arrays(self) -> NamedArrays:
        return jax.device_put(self.actor.unpack_weights(self.weights))

    def as_flax(self) -> Any:
        """Returns the variables of a Linen module, or a trained copy of an NNX module. See `prepare`.

        Raises:
            TypeError: If the policy is a program graph.
        """
        if not isinstance(self.actor, NetworkActor):
            raise TypeError("a program graph is no Flax module: use its `act`, or its `arrays`")
        if self.actor.normalize:
            warnings.warn("this module expects standardized inputs: give it policy.prepare(x)", stacklevel=2)
        return self.actor.module_adapter.as_flax(self.actor.get_module_arrays(self._device_arrays))

    def prepare(self, observation: RawObservation) -> PyTree:
        """Returns the Flax module's input for `observation`, normalized, as an array or a pytree."""
        inputs = jnp.asarray(self._encode(observation))
        if not isinstance(self.actor, NetworkActor):
            return inputs
        inputs = self.actor.normalize_observation(self._device_arrays, inputs)
        return self.actor.module_adapter.make_argument(inputs.reshape(self.actor.input_shape))

    def _encode(self, observation: RawObservation) -> Float32[np.ndarray, " inputs"]:
        """Uses NumPy, as JAX's dispatch would dominate each call of `act`."""
        if self.codec:
            return self.codec.encode(observation)
        inputs = np.hstack([np.empty(0), *map(np.ravel, jax.tree.leaves(observation))]).astype(np.float32)
        if inputs.size != (expected := self.actor.input_size):
            raise ValueError(f"this policy takes one observation of {expected} values, not {inputs.size}")
        return inputs

    def __repr__(self) -> str:
        description = self.actor.describe(self.weights)
        return f"Policy({self.settings['env']}, {self.settings['policy']}, {description})"

    def reset(self, seed: int = 0) -> None:
        """Starts an episode: resets a recurrent network's state, and seeds sampled actions with `seed`."""
        self._actor_state = self.actor.init_actor_state(jnp.uint32(seed))

    def act(self, observation: RawObservation) -> Any:
        """Returns the action for one observation, in the form that the environment takes.

        For a built-in environment, that is an int for a choice of actions, and booleans for buttons. If
        the observation has an action mask, the action is legal. For Pgx, pass the game's state.

        Raises:
            FloatingPointError: If the network's output is not finite.
        """
        if self._actor_state is None:
            self.reset()
        output = _act(self.actor, self._device_arrays, self._actor_state, self._encode(observation))
        if not output.is_finite:
            raise FloatingPointError("the policy's output is not finite for this observation")
        self._actor_state, action = output.actor_state, np.array(output.action)
        if self.codec:
            return self.codec.decode(action)
        return action if action.ndim else action.item()

    __call__ = act

    def check_compatible(self, task: Task) -> None:
        """Raises ValueError if the spaces of `task` are not those that this policy was trained on."""
        actual, expected = _describe_spaces(self.actor), _describe_spaces(task.env.space_spec)
        if actual != expected:
            raise ValueError(f"the policy does not fit the environment: it has {actual}, expected {expected}")
        # Conv finds the channel axis itself, so it accepts either layout of an image.
        if self.codec and not isinstance(unwrap_policy(self.network)[0], Conv):
            shape, env_shape = self.codec.observation.input_shape, task.env.space_spec.shape
            if min(len(shape), len(env_shape)) > 1 and shape != env_shape:
                raise ValueError(
                    f"the policy does not fit the environment: its input has shape {list(shape)}, "
                    f"and the environment gives {list(env_shape)}"
                )

    def make_task(self, env: EnvLike = None, **changes: Any) -> Task:
        """Returns the task that it was trained on, or that of another `env` or of changed settings."""
        randomize = changes.pop("randomize") if callable(changes.get("randomize")) else None
        values, env_object = dict(self.settings), None if isinstance(env, str) else env
        name = describe_env(env)["env"] if isinstance(env, str) else CUSTOM
        if env is not None and name != values["env"]:
            values = {key: value for key, value in values.items() if key in NETWORK_SETTINGS} | {"env": name}
        settings = resolve_settings(values | merge_env_options(values, normalize_keys(changes)))
        task = make_task(settings, env_object, self.codec.observation.input_shape if self.codec else None)
        task.randomize = randomize or task.randomize
        self.check_compatible(task)
        return task

    def test(
        self,
        env: EnvLike = None,
        episodes: int | None = None,
        device: str | None = None,
        backend: str | None = None,
        **changes: Any,
    ) -> Result:
        """Scores the policy on test episodes, as `popjax eval` does.

        Args:
            env: A name or an object. The default is the environment that it was trained on.
            episodes: The number of test episodes. The default is that of its run.
            device: "cpu" or "gpu". The default is the one that is faster for this workload.
            backend: The name of a back end. The default is the fastest that supports the workload.
            **changes: Settings of the environment, such as `difficulty=10`, `env_options` or `randomize`.

        Returns:
            The statistics of the returns.
        """
        task = self.make_task(env, **changes)
        evaluator = Evaluator(task.get_test_set(episodes), device, backend)
        with keep_worker_pool(evaluator.evaluation_set.episode_count):
            return run_in_thread(evaluator.compute_result, task, self.actor, self.weights).result()

    def save(self, path: PathLike) -> None:
        """Writes a policy file, which `popjax.load` reads."""
        spaces = self.actor.input_shape, self.actor.output_size, self.actor.action_kind, self.actor.bounds
        write_policy(path, PolicyRecord(self.arrays, self.settings, spaces, self.codec))


def _describe_spaces(spaces: Any) -> str:
    bounds = f" within {spaces.bounds}" if spaces.bounds else ""
    return f"{spaces.input_size} inputs and {spaces.output_size} outputs ({spaces.action_kind}){bounds}"


def inherit_settings(start: Policy, overrides: dict[str, Any]) -> dict[str, Any]:
    """Returns `overrides` on top of the settings that fix the network and the observations of `start`."""
    entry = ENVS.find_entry(env) if (env := start.settings["env"]) == overrides.get("env") else None
    names = *NETWORK_SETTINGS, *(entry.observation_options if entry else ())
    inherited = {name: value for name, value in start.settings.items() if name in names}
    return inherited | merge_env_options(inherited, overrides)


def make_wrapped_network(settings: Settings, module: PolicyLike = None) -> PolicyLike:
    """Returns the network that `settings` name, or the user's `module`, in the wrappers that they ask for."""
    if settings.policy == CUSTOM and module is None:
        raise ValueError("this needs the Flax module of its run: pass it as `policy`, from Python")
    network = module if settings.policy == CUSTOM else factory.make_network(settings.policy, dict(settings))
    network = Sampled(network) if settings.sample else network
    network = Normalized(network) if settings.normalize else network
    entry = ENVS.find_entry(settings.env)
    uses_encoding = settings.normalize or settings.policy == CUSTOM or entry is None or entry.uses_encoding
    return LegacyEncoded(network) if uses_encoding and settings.encoding == 1 else network


def load(path: PathLike, policy: PolicyLike = None, *, cell: int | None = None) -> Policy:
    """Reads a trained policy.

    Args:
        path: A policy file, a run directory or `pretrained:NAME`.
        policy: The Flax module, if the policy was trained with your own. Code is never stored.
        cell: A cell of the archive of a quality-diversity run, whose elite to load in place of its policy.

    Returns:
        The policy.

    Raises:
        FileNotFoundError: If there is no policy at `path`.
        ValueError: If the file is damaged, or does not match `policy`.
    """
    if isinstance(policy, str):
        raise ValueError(f"policy = {policy!r}: a file names its own network; pass only a module of your own")
    archive_weights = None if cell is None else archive_file.read_archive(path).get_weights(cell)
    record = read_policy(path := find_policy_file(path))
    settings = resolve_settings(normalize_keys(record.settings))
    network = make_wrapped_network(settings, unwrap_policy(policy)[0])
    try:
        shape, output_size, action_kind, bounds = record.spaces
        actor = factory.make_actor(network, shape, output_size, action_kind, bounds, record.codec)
    except (TypeError, AttributeError) as error:
        raise ValueError(f"{path} is cut short, or not a policy file: {error}") from error
    if actor.can_deserialize(record.arrays):
        weights = actor.deserialize_weights(record.arrays) if archive_weights is None else archive_weights
        return Policy(settings, network, actor, weights, record.codec)
    if settings.policy == CUSTOM:
        raise ValueError(f"{path} does not fit this module, whose arrays are {actor.weight_shapes}")
    raise ValueError(f"{path} is damaged: its arrays are not those of the network that it describes")
