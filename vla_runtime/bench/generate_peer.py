"""A token policy's chunk by transformers' own `generate`, under the same grammar."""

import torch
from transformers import LogitsProcessorList

from vla_runtime.contracts import ChunkRequest, Floats, TokenPolicy

MAX_TOKENS = 4096


def can_generate(policy: TokenPolicy, request: ChunkRequest) -> bool:
    """Only plain embeddings can be given to it: it has its own ideas of masks and positions."""
    return isinstance(policy.prompt(request.observation), torch.Tensor) and getattr(policy.codec, "streams", True)


@torch.inference_mode()
def generate(policy: TokenPolicy, request: ChunkRequest) -> Floats:
    """`policy` must not have been given to an engine."""
    decoder, codec, prefix = policy.decoder, policy.codec, policy.codec.encode(request.prefix)
    forced = decoder.get_input_embeddings()(torch.tensor(prefix, dtype=torch.long, device=decoder.device))

    def restrict(said: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        allowed = codec.allowed(prefix + said[0].tolist())
        at = slice(allowed.start, allowed.stop) if isinstance(allowed, range) and allowed.step == 1 else list(allowed)
        restricted = torch.full_like(scores, -torch.inf)
        restricted[:, at] = scores[:, at]
        return restricted

    def ended(said: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        return torch.tensor([not codec.allowed(prefix + said[0].tolist())], device=said.device)

    said = decoder.generate(
        inputs_embeds=torch.cat([policy.prompt(request.observation), forced])[None],
        max_new_tokens=MAX_TOKENS,
        do_sample=False,
        repetition_penalty=1.0,
        eos_token_id=None,
        logits_processor=LogitsProcessorList([restrict]),
        stopping_criteria=[ended],
    )
    return codec.decode(prefix + said[0].tolist())
