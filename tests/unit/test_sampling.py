import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from vla_runtime.backends.base import completed
from vla_runtime.backends.choices import NO_TOKEN, Choices
from vla_runtime.backends.reference import sampler
from vla_runtime.backends.reference.backend import finish_on_cpu
from vla_runtime.errors import DecodeError
from vla_runtime.models.sampling import Sampling, add_rows

LOGITS = torch.linspace(-1.5, 1.5, 16)[torch.randperm(16, generator=torch.Generator().manual_seed(0))][None]
DRAWS = 8000


def choose(logits, settings, first_position, allowed):
    """Row j is at position `first_position + j`. The way of a GPU and the way of a CPU must choose alike."""
    rows, vocabulary = logits.shape
    choices = Choices()
    for row in range(rows):
        output = range(first_position + row)  # With no penalty, only the output's length counts.
        add_rows(choices, settings, output, [[]], [allowed[row] if allowed else range(vocabulary)], vocabulary)
    tokens = sampler.sample(logits, choices).tolist()
    assert completed(finish_on_cpu(logits, choices, sampler.best_on_cpu(logits, choices), False)).tokens == tokens
    return tokens


def fit_to_transformers(temperature, top_k=0, top_p=1.0):
    """The chi-square p-value of our draws, under the distribution that transformers would sample."""
    scores = LOGITS.double()
    for warper in TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 16), TopPLogitsWarper(top_p):
        scores = warper(None, scores)
    expected = scores.softmax(dim=1)[0].numpy() * DRAWS
    settings = Sampling(temperature=temperature, top_k=top_k, top_p=top_p, seed=1)
    counts = np.bincount(choose(LOGITS.expand(DRAWS, -1), settings, 0, None), minlength=16)
    assert ((counts > 0) == (expected > 0)).all()
    return chisquare(counts[expected > 0], expected[expected > 0]).pvalue


@pytest.mark.parametrize("settings", [(1.0,), (0.6,), (1.3, 5), (1.0, 0, 0.7), (0.8, 9, 0.8)])
def test_draws_follow_the_distribution(settings):
    assert fit_to_transformers(*settings) > 0.001


def test_slightly_weak_noise_is_caught(monkeypatch):
    honest = sampler.gumbel_noise
    monkeypatch.setattr(sampler, "gumbel_noise", lambda *key: 0.88 * honest(*key))
    assert fit_to_transformers(1.0) < 0.001


def test_noise_belongs_to_the_seed_and_the_position():
    rows, warm = LOGITS.expand(50, -1), Sampling(temperature=1.0, seed=5)
    tokens = choose(rows, warm, 0, None)
    assert choose(rows[20:], warm, 20, None) == tokens[20:]
    assert choose(torch.nn.functional.pad(rows, (0, 7), value=-1e30), warm, 0, None) == tokens
    assert choose(rows, Sampling(temperature=1.0, seed=6), 0, None) != tokens


def test_a_tiny_temperature_is_greedy():
    assert choose(LOGITS * 30, Sampling(temperature=1e-45), 0, None) == [LOGITS.argmax()]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_choose_nothing(temperature, value):
    assert choose(torch.tensor([[0.0, value, 1.0]]), Sampling(temperature=temperature), 0, [range(3)]) == [NO_TOKEN]


@pytest.mark.parametrize(
    "setting", [{"temperature": -1}, {"temperature": float("nan")}, {"top_k": -1}, {"top_p": 0}, {"seed": -1}]
)
def test_a_setting_out_of_range_is_named(setting):
    with pytest.raises(DecodeError, match=next(iter(setting))):
        Sampling(**setting)
