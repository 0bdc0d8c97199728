"""What a head drafts is what its trainer meant it to. The output is exact with any drafts, so only this shows it."""

from copy import deepcopy
from functools import cache

import pytest
import torch
from plain_heads import TARGET_NAME, PlainDFlash, PlainEagle3, make_dflash, make_eagle3
from tiny_models import finish, fixed_costs, model_of, tiny

from vla_runtime.backends.choose import cpu_lanes
from vla_runtime.errors import DecodeError
from vla_runtime.models.heads.loading import load_head
from vla_runtime.models.model import Model
from vla_runtime.runners.tokens import TokenRunner
from vla_runtime.speculation.drafters.head import HeadDrafter
from vla_runtime.speculation.sequence import Sequence

HAS_KERNELS = cpu_lanes(torch.device("cpu"), torch.float32) is not None
BACKENDS = ["torch", pytest.param("cpu", marks=pytest.mark.skipif(not HAS_KERNELS, reason="It needs AVX2."))]
TAPS = "eagle_aux_hidden_state_layer_ids"
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 512}
WINDOW = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True, "sliding_window": 8}
EAGLES = {
    # Published heads state a context of 2,048 tokens, and are used far beyond it.
    "safeailab": ("safeailab", {"layer": {"max_position_embeddings": 8}}),
    "safeailab, own width": ("safeailab", {"layer": {"hidden_size": 128}, "embedding": True}),
    "specforge, taps and rope": (
        "specforge",
        {
            "eagle_config": {TAPS: [0, 3, 8], "use_aux_hidden_state": True},
            "layer": {"head_dim": 32, "rope_theta": 500.0, "rope_scaling": LLAMA3_ROPE},
            "embedding": True,
        },
    ),
    "specforge, 3.1": ("specforge", {"fc_norm": True, "norm_output": True, "draft_tokens": 61}),
    "specforge, the target's type and window": ("specforge", {"layer": {"model_type": "qwen2", "sliding_window": 4}}),
    "speculators, norm_before_residual": ("speculators", {"norm_before_residual": True, TAPS: None, "embedding": True}),
    "speculators, norm_before_fc": ("speculators", {"norm_before_fc": True, "layer": {"rope_parameters": YARN}}),
    "speculators, fc_norm": ("speculators", {"fc_norm": True, TAPS: [10, 0, 4, 6]}),
    "speculators, norm_output": (
        "speculators",
        {"norm_output": True, "layer": {"attention_bias": True, "mlp_bias": True}},
    ),
    "speculators, two qwen3 layers": (
        "speculators",
        {"layer": {"model_type": "qwen3", "head_dim": 32, "num_hidden_layers": 2}},
    ),
    "speculators, window": ("speculators", {"layer": WINDOW | {"num_hidden_layers": 2, "sliding_window": 6}}),
}
DFLASHES = {
    "specforge": ("specforge", {}),
    "specforge, default taps": ("specforge", {"dflash_config": {"mask_token_id": 3, "block_size": 7}}),
    "specforge, window": ("specforge", {"layer": WINDOW}),
    "z-lab, two-way window": ("specforge", {"layer": WINDOW, "is_causal": False}),
    "speculators": ("speculators", {}),
    "speculators, sample_from_anchor": ("speculators", {"sample_from_anchor": True, "draft_tokens": 61}),
    "speculators, llama's type": ("speculators", {"layer": WINDOW | {"model_type": "llama"}}),
    "speculators, two-way window": ("speculators", {"layer": WINDOW, "sliding_window_non_causal": True}),
}
KINDS = {"eagle3": (make_eagle3, PlainEagle3, EAGLES), "dflash": (make_dflash, PlainDFlash, DFLASHES)}


@cache
def target_module(family, vocabulary):
    return tiny(family, num_hidden_layers=10, vocab_size=vocabulary, head_dim=16)


@cache
def target_network(backend, family, vocabulary):
    return model_of(deepcopy(target_module(family, vocabulary)), backend, costs=fixed_costs({1: 1, 32: 2})).network


class RecordingDrafter(HeadDrafter):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.drafts = []
        self.drafts_after_branches = 0
        self._took_branch = {}

    def draft(self, sequences, levels, least, sliced):
        found = yield from super().draft(sequences, levels, least, sliced)
        self.drafts += [(sequence.tokens, found[sequence]) for sequence in sequences]
        self.drafts_after_branches += sum(self._took_branch.get(sequence, False) for sequence in sequences)
        return found

    def note_path(self, sequence, root, rows):
        self._took_branch[sequence] = rows != list(range(len(rows)))
        super().note_path(sequence, root, rows)


def prompt(length, vocabulary=61):
    return torch.randint(vocabulary, (length,), generator=torch.Generator().manual_seed(length)).tolist()


def decode(folder, network, sequences):
    head = load_head(str(folder), TARGET_NAME, network, rounded=False)
    model = Model(network, 32, 32, max_batch=2, costs=fixed_costs({1: 1, 32: 2}), taps=head.config.taps)
    assert model.backend == network.backend.name
    drafter = RecordingDrafter(head, model, 2)
    runner = TokenRunner(model, drafter)
    for sequence in sequences:
        runner.add(sequence)
    while runner.sequences:
        runner.step()
    # A head that raises is left out of the step, so the drafts are counted.
    assert len(drafter.drafts) == sum(sequence.passes - 1 for sequence in sequences) > 0
    return drafter


def check_draft(plain, tokens, levels):
    """Each candidate has the plain probability after its own path, and no likelier one was passed over."""
    is_beam = isinstance(plain, PlainEagle3)
    beam = [([], 0.0)]
    for candidates in levels:
        expected = torch.stack([plain.probabilities(tokens, path).log() for path, _ in beam])
        chosen = [(int(parent), int(token)) for token, parent, _ in candidates]
        assert len(set(chosen)) == len(chosen)
        assert [own for _, _, own in candidates] == pytest.approx([expected[c].item() for c in chosen], abs=2e-3)
        totals = expected + torch.tensor([score for _, score in beam])[:, None]
        best = totals.flatten().topk(len(chosen)).values.tolist()
        assert [totals[c].item() for c in chosen] == pytest.approx(best, abs=2e-3)
        beam = [([*beam[parent][0], token], totals[parent, token].item()) for parent, token in chosen]
        if not is_beam:
            beam = beam[:1]


def check_drafts(plain, backend, depth=3, family="llama"):
    """The second draft goes on from the cache that the first one left."""
    sequence = Sequence(prompt=prompt(14), max_tokens=3, depth=depth)
    drafts = decode(plain.folder, target_network(backend, family, 61), [sequence]).drafts
    for tokens, levels in drafts:
        assert len(levels) >= depth
        check_draft(plain, tokens, levels)
    return drafts


@pytest.fixture(scope="module")
def plain_head(tmp_path_factory):
    """The back ends share a head, and so what the plain one has worked out."""

    @cache
    def make(kind, case, family="llama", vocabulary=61):
        maker, plain_class, cases = KINDS[kind]
        layout, options = cases[case]
        target = target_module(family, vocabulary)
        folder = maker(tmp_path_factory.mktemp(kind), target, layout, **{"draft_tokens": vocabulary * 7 // 8} | options)
        return plain_class(folder, target)

    return make


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", EAGLES)
def test_eagle3_drafts_what_the_plain_one_does(plain_head, case, backend):
    check_drafts(plain_head("eagle3", case), backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", DFLASHES)
def test_dflash_drafts_what_the_plain_one_does(plain_head, case, backend):
    plain = plain_head("dflash", case)
    _, levels = check_drafts(plain, backend)[0]
    assert len(levels) == plain.settings["block_size"] - (not plain.settings.get("sample_from_anchor"))


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_deepest_beam_keeps_its_branches_apart(plain_head, backend):
    drafts = check_drafts(plain_head("eagle3", "safeailab"), backend, depth=8)
    assert any(len({parent for _, parent, _ in level}) > 1 for _, levels in drafts for level in levels[4:])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("kind", "case"), [("eagle3", "safeailab"), ("dflash", "speculators")])
def test_drafts_stay_right_in_a_batch_after_accepted_branches(plain_head, kind, case, backend):
    """With 8 tokens even a random head is often right. The longer prompt's entries are written ahead of its draft."""
    plain = plain_head(kind, case, vocabulary=8)
    sequences = [Sequence(prompt=prompt(length, 8), max_tokens=7, depth=12) for length in (3, 45)]
    drafter = decode(plain.folder, target_network(backend, "llama", 8), sequences)
    assert drafter.drafts_after_branches
    for tokens, levels in drafter.drafts:
        check_draft(plain, tokens, levels[:2])


@pytest.mark.parametrize(("kind", "case"), [("eagle3", "safeailab"), ("dflash", "speculators")])
def test_drafts_stay_right_after_a_shared_prefix_a_preemption_and_steps_at_depth_0(plain_head, kind, case):
    """The later sequence takes the last of the four blocks, and is preempted when the earlier one needs it."""
    plain = plain_head(kind, case, vocabulary=8)
    network = target_network("cpu" if HAS_KERNELS else "torch", "llama", 8)
    head = load_head(str(plain.folder), TARGET_NAME, network, rounded=False)
    model = Model(network, 4, max_batch=2, costs=fixed_costs({1: 1, 32: 2}), taps=head.config.taps)
    prompts = [prompt(17, 8) + prompt(more, 8) for more in (9, 14)]
    answers = [finish(TokenRunner(model), Sequence(prompt=own, max_tokens=14)).output for own in prompts]
    drafter = RecordingDrafter(head, model, 2)
    runner = TokenRunner(model, drafter)
    sequences = [Sequence(prompt=own, max_tokens=14) for own in prompts]
    for sequence in sequences:
        runner.add(sequence)
    before_preemption = 0
    while runner.sequences:
        if not runner.stats.preemptions:
            before_preemption = len(drafter.drafts)
        for sequence in sequences:
            sequence.depth = 2 if runner.rounds % 3 == 1 else 0
        runner.step()
    assert [sequence.output for sequence in sequences] == answers
    assert runner.stats.reused_tokens and runner.stats.preemptions
    assert any(tokens[:31] == prompts[1] for tokens, _ in drafter.drafts[before_preemption:])
    for tokens, levels in drafter.drafts:
        check_draft(plain, tokens, levels[:2])


@pytest.mark.parametrize("family", ["gemma", "olmo2"])
def test_a_target_may_scale_its_embedding_or_run_in_the_layers_of_transformers(plain_head, family):
    """Gemma scales what it reads from its table of embeddings, and a head that borrows the table does not."""
    check_drafts(plain_head("dflash", "specforge", family), "torch", family=family)
    check_drafts(plain_head("eagle3", "safeailab", family), "torch", family=family)


def test_the_last_tap_is_refused_where_it_comes_after_the_final_norm(plain_head):
    plain = plain_head("eagle3", "speculators, fc_norm")
    with pytest.raises(DecodeError, match="only after its final norm"):
        load_head(str(plain.folder), TARGET_NAME, target_network("torch", "olmo2", 61))


def test_a_head_with_fewer_tokens_than_candidates_is_refused(tmp_path):
    make_eagle3(tmp_path, target_module("llama", 61), "safeailab", draft_tokens=3)
    with pytest.raises(DecodeError, match="has 3 tokens"):
        load_head(str(tmp_path), TARGET_NAME, target_network("torch", "llama", 61))
