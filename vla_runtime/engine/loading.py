"""Turns a policy's name, folder, Hugging Face id or `module:factory` into a policy, and readies its model."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from vla_runtime.backends.choose import INT8, make_backend, resolve_placement
from vla_runtime.common import checkpoints, plugins
from vla_runtime.common.exclusive import give_way
from vla_runtime.config import Batching, EngineOptions
from vla_runtime.contracts import AnyPolicy, BatchPolicy, Policy, TokenPolicy
from vla_runtime.errors import InputError
from vla_runtime.models import budget
from vla_runtime.models.graphs import recorder_for
from vla_runtime.models.heads.network import HeadNetwork
from vla_runtime.models.loading import AnyNetwork, convert_small_layers, from_module
from vla_runtime.models.model import Model
from vla_runtime.runners.tokens import TokenRunner
from vla_runtime.speculation.drafters.head import HeadDrafter

SMALLER = "Choose a smaller --dtype, or a --device with more memory."


def load_policy(ref: str, options: Mapping[str, Any] | None = None, **placement: Any) -> AnyPolicy:
    """The factory, or the family, gets `options`, and those of `placement` that it names."""
    factory: Callable[..., Any]
    if checkpoints.is_checkpoint(ref):
        location = checkpoints.locate(ref)
        factory, folders = checkpoints.family_of(location.folder).load, [location.folder]
        if location.downloaded_to and (problems := checkpoints.describe_before_weights(location, options).problems):
            raise problems[0]
        location.fetch_weights()
    else:
        factory, folders = plugins.find("policy", ref), []
    give_way()
    policy = plugins.call(factory, f"policy {ref!r}", folders, options, placement)
    if not isinstance(policy, Policy | BatchPolicy | TokenPolicy):
        raise InputError(
            f"{ref} gave a {type(policy).__name__}, which is not a policy. It needs spec and check_task, "
            "and either predict, or predict_batch and new_memory, or decoder, codec and prompt."
        )
    return policy


def load_placed_policy(options: EngineOptions) -> AnyPolicy:
    if options.dtype == INT8:
        raise InputError("int8 is for text models: it would change a policy's actions.")
    device, dtype = resolve_placement(options)
    engine = {"engine_backend": options.wanted_backend, "engine_max_batch": options.max_batch}
    remedy = f"{SMALLER} A flow policy's cache shrinks with --max-batch."
    with budget.memory_for(f"the weights of {options.policy} in {dtype}", device, remedy):
        return load_policy(options.policy, options.policy_options, device=str(device), dtype=dtype, **engine)


def network_for(policy: TokenPolicy, backend: str) -> AnyNetwork:
    """Takes the policy's decoder over. Our own policies also get the back end's help with their vision passes."""
    give_way()
    decoder = policy.decoder
    device = decoder.device
    with budget.memory_for("the policy's decoder and its vision pass", device, SMALLER):
        network = from_module(decoder, make_backend(backend, device, decoder.dtype))
        if hasattr(policy, "convert_vision") and network.backend.name == "cpu":
            policy.convert_vision(partial(convert_small_layers, backend=network.backend))
        if hasattr(policy, "record_vision") and (record := recorder_for(network.backend.name, device)) is not None:
            policy.record_vision(record)
    return network


def token_runner(
    network: AnyNetwork, max_batch: int, head: HeadNetwork | None = None, taps: tuple[int, ...] = ()
) -> TokenRunner:
    """`taps` are for training a head."""
    model = Model(network, max_batch=max_batch, taps=taps if head is None else head.taps.layers)
    drafter = None if head is None else HeadDrafter(head, model, max_batch)
    return TokenRunner(model, drafter, Batching(max_batch=max_batch))


def require_tokens(policy: AnyPolicy, ref: str) -> TokenPolicy:
    if not isinstance(policy, TokenPolicy):
        raise InputError(f"{ref} writes no tokens, so a head drafter has nothing to guess for it.")
    return policy
