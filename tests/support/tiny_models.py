"""Tiny random models, and decoding by transformers alone to compare with."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from vla_runtime.backends.choices import TokenMask
from vla_runtime.backends.choose import make_backend
from vla_runtime.errors import DecodeError
from vla_runtime.models.costs import CostModel
from vla_runtime.models.loading import from_module
from vla_runtime.models.model import Model
from vla_runtime.speculation.draft import Draft
from vla_runtime.text.checkpoint import Checkpoint

SIZES = {
    "vocab_size": 61,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 96,
    "initializer_range": 0.2,  # with the usual 0.02 a model repeats two tokens, and equality proves nothing
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
    "tie_word_embeddings": False,
}


def tiny(family="llama", seed=0, **changes):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **SIZES | changes), attn_implementation="eager"
    )
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms and biases start as ones and zeros, which would hide their misuse
                parameter += 0.2 * torch.randn_like(parameter)
    return model.eval()


def greedy(model, prompt, count, **options):
    ids = torch.tensor([prompt])
    out = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, **options)
    return out[0, len(prompt) :].tolist()


def model_of(module, backend="auto", dtype=torch.float32, device="cpu", rounding=None, **options):
    """Takes a transformers model over. The options are those of `Model`."""
    return Model(from_module(module, make_backend(backend, torch.device(device), dtype, rounding)), **options)


def fixed_costs(seconds_by_rows):
    """With these, what the planner does depends on no timing."""
    return CostModel(seconds_by_rows, learns=False)


def mask_of(tokens):
    """It is no wider than it has to be, as a target's mask may be narrower than its drafter's vocabulary."""
    flags = np.zeros(32 * (max(tokens, default=0) // 32 + 1), bool)
    flags[list(tokens)] = True
    return TokenMask(np.packbits(flags, bitorder="little"))


def finish(runner, *sequences):
    for sequence in sequences:
        runner.add(sequence)
    while runner.sequences:
        runner.step()
    return sequences[0]


class Scripted:
    """Drafts from a known answer, spoiling the tokens at some positions."""

    def __init__(self, answer, wrong_at=()):
        self.answer = [(token + 1) % 61 if i in wrong_at else token for i, token in enumerate(answer)]

    def propose(self, sequence, depth):
        tokens = self.answer[len(sequence.output) :]
        return Draft("scripted", tokens, [0] * len(tokens))

    def observe(self, sequence, predicted):
        pass


def reachable(name):
    try:
        assert Checkpoint(name).weight_files  # A forked server cannot download them.
    except DecodeError as error:
        if "cannot be fetched" not in str(error):
            raise
        pytest.skip(f"{name} cannot be downloaded here")
    return name


def byte_tokenizer(reverse=False):
    """One token for each byte, so that every character outside ASCII is split."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", chat_template=template)


def save_text_model(folder, reverse=False, **changes):
    tiny(**{"vocab_size": 257} | changes).save_pretrained(folder)
    byte_tokenizer(reverse).save_pretrained(folder)
    return str(folder)


def png(colour="red", size=(64, 48)):
    Image.new("RGB", size, colour).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()
