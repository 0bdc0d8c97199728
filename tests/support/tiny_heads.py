"""Heads for tiny models, as the trainer makes them."""

import torch

from vla_runtime.config import Batching
from vla_runtime.models.heads.eagle import Eagle
from vla_runtime.models.model import Model
from vla_runtime.runners.tokens import TokenRunner
from vla_runtime.speculation.drafters.head import HeadDrafter
from vla_runtime.training.student import Student, taps_for


def student_for(network, tokens=range(0, 61, 4)):
    """It is untrained, but guesses among so few tokens that some of its drafts are right."""
    torch.manual_seed(1)
    student = Student(network, taps_for(len(network.windows)), torch.tensor(tokens))
    with torch.no_grad():
        for weight in (*student.parameters(), student.readout):
            if weight.ndim == 1:
                weight += 0.2 * torch.randn_like(weight)
            weight.copy_(weight.bfloat16())  # They are saved so.
    return student


def eagle_for(network, student=None):
    return Eagle((student or student_for(network)).checkpoint(), network, network.backend)


def runner_with(head, network, max_batch=8, **options):
    model = Model(network, max_batch=max_batch, taps=head.taps.layers, **options)
    return TokenRunner(model, HeadDrafter(head, model, max_batch), Batching(max_batch=max_batch))


def watch_drafts(runner):
    """Gives a list that gets each draft's sequence, its tokens so far, and its candidates."""
    drafter = runner.speculator.drafter
    seen, draft = [], drafter.draft

    def watched(sequences, levels, least, sliced):
        candidates = yield from draft(sequences, levels, least, sliced)
        seen.extend((sequence, sequence.tokens, torch.tensor(own)) for sequence, own in candidates.items())
        return candidates

    drafter.draft = watched
    return seen
