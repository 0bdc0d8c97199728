"""Fits a student to the samples, and saves its state as it goes."""

import random
import time
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from vla_runtime.common.progress import OnProgress
from vla_runtime.training.samples import Sample
from vla_runtime.training.student import Student

STEP_WEIGHTS = (1.0, 0.6, 0.4)  # For the steps of a draft that are trained.
BATCH_TOKENS = 2048
LEARNING_RATE = 2e-3
WEIGHT_DECAY = 0.1
WARM_UP_STEPS = 20
STATE_WEIGHT = 3.0  # Of the loss on the target's next state, which teaches far more than one token does.
SOFT_SHARE = 0.6  # Of the label, the share that is the target's own distribution.
COVERAGE = 0.985  # The draft vocabulary holds the commonest tokens, which together make up this share.
MAX_DRAFT_VOCABULARY = 32_000
SMALL_VOCABULARY = 2048  # Up to this many different tokens, all that were seen are kept.
SAVE_EVERY_S = 60


def draft_vocabulary(samples: Sequence[Sample], vocabulary: int) -> Tensor:
    """Reading the readout's weights is much of a draft's time, so the rare tokens are left out."""
    written = torch.cat([sample.tokens[sample.given :] for sample in samples])
    counts, tokens = written.bincount(minlength=vocabulary).sort(descending=True, stable=True)
    size = int(counts.count_nonzero())
    if size > SMALL_VOCABULARY:
        size = min(int((counts.cumsum(0) < COVERAGE * len(written)).sum()), MAX_DRAFT_VOCABULARY)
    kept: Tensor = tokens[: -(-size // 64) * 64].sort().values
    return kept


def fit(
    student: Student, samples: Sequence[Sample], epochs: int, seed: int, file: Path, on_progress: OnProgress
) -> None:
    """It goes on from `file` if that was saved for the same batches."""
    batches = [batch for epoch in range(epochs) for batch in _batches(samples, random.Random(f"{seed} {epoch}"))]
    matrices = [weight for weight in student.parameters() if weight.ndim == 2]
    norms = [weight for weight in student.parameters() if weight.ndim == 1]
    optimizers = [
        torch.optim.Muon(matrices, LEARNING_RATE, WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(norms, LEARNING_RATE, weight_decay=0.0),
    ]
    plan = f"{len(samples)} samples in {len(batches)} batches"
    saved_at = time.monotonic()
    for step in range(_restore(student, optimizers, file, plan), len(batches)):
        loss(student, batches[step]).backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * min((step + 1) / WARM_UP_STEPS, 1 - step / len(batches))
            optimizer.step()
            optimizer.zero_grad()
        if time.monotonic() - saved_at >= SAVE_EVERY_S or step == len(batches) - 1:
            _save(student, optimizers, file, {"plan": plan, "steps": str(step + 1)})
            saved_at = time.monotonic()
        on_progress("training", step + 1, len(batches))


def loss(student: Student, batch: Sequence[Sample]) -> Tensor:
    device = student.readout.device
    steps = len(STEP_WEIGHTS)
    states = pad_sequence([sample.states for sample in batch], batch_first=True).to(device)
    rows = states.shape[1]
    tokens = F.pad(pad_sequence([sample.tokens for sample in batch], batch_first=True), (0, steps)).to(device)
    given, lengths = torch.tensor([(sample.given, len(sample.tokens)) for sample in batch], device=device).T[:, :, None]
    first_row = min(sample.given for sample in batch) - 1  # A draft starts from the first token that was written.
    places = torch.arange(first_row, rows, device=device)
    total = states.new_zeros((), dtype=torch.float32)
    with torch.autocast(device.type, torch.bfloat16, enabled=_has_fast_bfloat16(device)):
        # Row t of these is about token t + 1.
        teacher = student.teacher_state(states[:, first_row:, -1])
        labels = _labels(student, teacher, tokens[:, first_row + 1 : rows + 1])
        for step, guessed in enumerate(student(states, tokens, first_row, steps)):
            counts = (places >= given - 1) & (places + step + 2 < lengths)
            sequence, row = counts.nonzero().T
            if not len(row):
                break
            guessed = guessed[sequence, row]
            wanted = teacher[sequence, row + step + 1]
            token_loss = F.cross_entropy(F.linear(guessed, student.readout).float(), labels[sequence, row + step + 1])
            state_loss = (guessed - wanted).square().mean() / wanted.square().mean()
            total = total + STEP_WEIGHTS[step] * (token_loss + STATE_WEIGHT * state_loss)
    return total


@torch.no_grad()
def _labels(student: Student, teacher: Tensor, tokens: Tensor) -> Tensor:
    """Where a grammar or a penalty chose another token than the target's likeliest, its distribution would mislead."""
    labels = F.linear(teacher, student.readout).float().softmax(dim=2)
    places = torch.searchsorted(student.target_tokens, tokens.contiguous()).clamp(max=labels.shape[2] - 1)[:, :, None]
    is_draftable = student.target_tokens[places] == tokens[:, :, None]
    is_likely = labels.gather(2, places) >= 0.5 * labels.amax(dim=2, keepdim=True)
    soft_share = torch.where(is_draftable, SOFT_SHARE * is_likely, 1.0)
    return labels.mul_(soft_share).scatter_add_(2, places, 1 - soft_share)


def _has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(False))
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


def _batches(samples: Sequence[Sample], shuffler: random.Random) -> list[list[Sample]]:
    """Samples of about one length go together, so that little is padding."""
    batches: list[list[Sample]] = [[]]
    for sample in sorted(samples, key=lambda sample: len(sample.tokens) * shuffler.uniform(1, 1.1), reverse=True):
        if batches[-1] and (len(batches[-1]) + 1) * len(batches[-1][0].tokens) > BATCH_TOKENS:
            batches.append([])
        batches[-1].append(sample)
    shuffler.shuffle(batches)
    return batches


def _save(student: Student, optimizers: list[torch.optim.Optimizer], file: Path, notes: dict[str, str]) -> None:
    tensors = {f"weights/{name}": weight for name, weight in student.state_dict().items()}
    for number, optimizer in enumerate(optimizers):
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= {f"{number}/{index}/{name}": value for name, value in state.items()}
    partial = file.with_suffix(".partial")
    save_file(tensors, partial, notes)
    partial.replace(file)


def _restore(student: Student, optimizers: list[torch.optim.Optimizer], file: Path, plan: str) -> int:
    """Gives the steps that are done."""
    if not file.exists():
        return 0
    with safe_open(file, "pt") as saved:
        if saved.metadata()["plan"] != plan:
            return 0
        student.load_state_dict({name: saved.get_tensor(f"weights/{name}") for name in student.state_dict()})
        for number, optimizer in enumerate(optimizers):
            state = optimizer.state_dict()
            for key in saved.offset_keys():
                if key.startswith(f"{number}/"):
                    _, index, name = key.split("/")
                    state["state"].setdefault(int(index), {})[name] = saved.get_tensor(key).clone()
            optimizer.load_state_dict(state)
        return int(saved.metadata()["steps"])
