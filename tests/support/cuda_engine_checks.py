"""Whole models and runs on the cuda back end, against the torch back end. A subclass gives `device` and the sizes."""

import numpy as np
import pytest
import torch
from cuda_support import ONE_OF_EACH, assert_close
from plain_heads import TARGET_NAME, make_dflash, make_eagle3
from tiny_heads import runner_with
from tiny_models import Scripted, finish, greedy, model_of, tiny
from vla_policies.reference import family as reference

pytest.importorskip("triton")

from vla_runtime.backends.base import completed
from vla_runtime.backends.batch import BlockTable, Segment
from vla_runtime.backends.cuda.backend import CudaBackend
from vla_runtime.backends.cuda.ops import CudaOps
from vla_runtime.backends.reference.backend import TorchBackend
from vla_runtime.bench.device_checks import Knowing
from vla_runtime.bench.device_counts import CountingDevice
from vla_runtime.common.compatibility import blank_observation
from vla_runtime.contracts import ChunkRequest
from vla_runtime.engine.policy import PolicyRunner
from vla_runtime.errors import DecodeError
from vla_runtime.models.heads.config import Target
from vla_runtime.models.heads.dflash import DFlash
from vla_runtime.models.heads.eagle import Eagle
from vla_runtime.models.heads.formats import read_head
from vla_runtime.models.loading import from_module
from vla_runtime.models.model import Model
from vla_runtime.models.sampling import Sampling
from vla_runtime.runners.tokens import TokenRunner
from vla_runtime.speculation.drafters.model import ModelDrafter
from vla_runtime.speculation.sequence import Sequence

FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 3},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "gemma": {"head_dim": 16, "tie_word_embeddings": True},
}
FEW_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 32}  # The interpreter is slow.
WARM = Sampling(temperature=0.9, seed=3, frequency_penalty=0.5, repetition_penalty=1.1)


def small(family="llama", layers=1, **changes):
    return tiny(family, num_hidden_layers=layers, **FEW_HEADS | changes)


def counted_model(module, device, **options):
    counter = CountingDevice(device)
    model = Model(from_module(module, CudaBackend(device, torch.float32, counter)), **options)
    assert model.backend == "cuda"
    return model, counter


def alternating(output):
    return range(5, 50) if len(output) % 2 else {1, 2, 7}


def outputs(runner, sequences):
    finish(runner, *sequences)
    assert [sequence.error for sequence in sequences] == [None] * len(sequences)
    return [sequence.output for sequence in sequences]


def wrong_gate(patch):
    gate = CudaOps.gate
    patch.setattr(CudaOps, "gate", lambda ops, gate_up: 1.02 * gate(ops, gate_up))


def wrong_sampler(patch):
    patch.setattr(CudaOps, "sample", lambda ops, logits, results: results.fill_(1))


def refusing_compiler(patch):
    def attend(*_):
        raise RuntimeError("out of resource: shared memory")

    patch.setattr(CudaOps, "attend", attend)


def stale_graphs(patch):
    patch.setattr(CountingDevice, "record", lambda device, work: lambda: None)


def refused_recording(patch):
    def record(*_):
        raise RuntimeError("operation not permitted\nwhen stream is capturing")

    patch.setattr(CountingDevice, "record", record)


class EngineChecks:
    tokens: int  # How many each sequence of a run writes.
    batches: tuple[int, ...]  # For which the steps are counted.
    policy_steps: int  # How much of the reference policy's chunk is compared.

    @pytest.mark.parametrize("family", FAMILIES)
    def test_a_family_gives_torchs_logits(self, device, family):
        """A prompt, then a tree beside another's prompt of embeddings, then one row after the tree is rolled back."""
        embeddings = torch.randn(2, FEW_HEADS["hidden_size"]).to(device)
        results = []
        for backend in ("cuda", "torch"):
            model = model_of(small(family, 2, **FAMILIES[family]), backend, device=device, cache_blocks=4)
            assert model.backend == backend
            table = BlockTable()
            logits = [model.logits([Segment(table, [5, 9, 2, 7], 1)])]
            two_way = Segment(BlockTable(), [8], 2, embeddings=embeddings, two_way_rows=3)
            logits.append(model.logits([Segment(table, [3, 4, 6], 3, [-1, -1]), two_way]))
            table.length = 5
            logits.append(model.logits([Segment(table, [1], 1)]))
            results.append(torch.cat(logits))
        assert_close(*results)

    def test_another_architecture_runs_in_its_own_layers(self, device):
        sizes = {"head_dim": 16, "sliding_window": 3}
        model = model_of(tiny("gemma2", **sizes), "cuda", device=device, cache_blocks=4)
        assert model.path == "torch back end, op by op, in transformers' layers"
        assert outputs(TokenRunner(model), [Sequence(prompt=[3, 4], max_tokens=9)]) == [
            greedy(tiny("gemma2", **sizes), [3, 4], 9)
        ]

    def test_the_reference_policy_gives_torchs_actions(self, device):
        chunks = []
        for backend, speculation in (("cuda", 3), ("torch", "off")):
            runner = PolicyRunner(reference.load(device=str(device)), speculation, backend, max_batch=1)
            assert runner.backend == backend
            observation = blank_observation(runner.spec, "put the red block in the left bin")
            prefix = np.empty((0, len(runner.spec.action_names)))
            request = ChunkRequest(request_id=0, episode=0, tick=0, observation=observation, prefix=prefix)
            runner.submit(runner.open_session(observation.task), request)
            steps = []
            while len(steps) < self.policy_steps:
                assert runner.busy
                steps += [step for _, piece in runner.step() for step in piece.actions]
            chunks.append(steps[: self.policy_steps])
        np.testing.assert_array_equal(*chunks)

    def test_a_speculative_run_gives_torchs_plain_tokens_and_records_and_allocates_nothing(self, device):
        """Chains and trees, greedy and sampled, with a grammar, and after a prefix that another has cached."""
        prefix = list(range(17))
        requests = [
            {"prompt": prefix},
            {"prompt": [7], "sampling": WARM},
            {"prompt": [9, 2], "grammar": alternating},
            {"prompt": [*prefix, 40]},
        ]
        plain = TokenRunner(model_of(small(layers=2), "torch", device=device))
        answers = outputs(plain, [Sequence(max_tokens=self.tokens, **request) for request in requests])
        drafters = [Scripted(answers[0], range(2, 99, 3)), Knowing(answers[1]), Scripted(answers[2], [3]), None]
        sequences = [
            Sequence(max_tokens=self.tokens, drafter=drafter, depth=4, **request)
            for request, drafter in zip(requests, drafters, strict=True)
        ]
        model, counter = counted_model(small(layers=2), device, cache_blocks=32)
        recordings = counter.counts["recordings"]
        cache = [tensor for layer in range(2) for tensor in model.cache.layer(layer)]
        runner = TokenRunner(model)
        assert outputs(runner, sequences[:3]) + outputs(runner, sequences[3:]) == answers
        assert all(sequence.passes < self.tokens for sequence in sequences[:3])
        assert sequences[3].reused_tokens == 16
        assert counter.counts["recordings"] == recordings > 0
        assert [id(tensor) for layer in range(2) for tensor in model.cache.layer(layer)] == list(map(id, cache))

    def test_a_draft_model_drafts_on_the_same_back_end(self, device):
        """It has the target's weights and noise, so all that it drafts is accepted."""
        plain = TokenRunner(model_of(small(), "torch", device=device))
        answers = outputs(plain, [Sequence(prompt=[5, 9], max_tokens=8, sampling=WARM)])
        target, draft = (counted_model(small(), device, cache_blocks=4)[0] for _ in range(2))
        sequence = Sequence(prompt=[5, 9], max_tokens=8, sampling=WARM, depth=3)
        assert outputs(TokenRunner(target, ModelDrafter(draft, target.vocabulary)), [sequence]) == answers
        assert sequence.passes == 2

    @pytest.mark.parametrize("kind", ["eagle3", "dflash"])
    def test_a_head_drafts_what_it_does_on_torch_in_one_replay_and_one_wait(self, device, kind, tmp_path):
        """Two sequences are padded to three. One samples, and the other's prompt is too long to go with its draft."""
        module = small()
        if kind == "eagle3":
            folder = make_eagle3(tmp_path, module, "speculators", FEW_HEADS, eagle_aux_hidden_state_layer_ids=[1, 0])
        else:
            layer = FEW_HEADS | {"num_hidden_layers": 1}
            folder = make_dflash(
                tmp_path, module, "speculators", layer, aux_hidden_state_layer_ids=[0, 1], block_size=4
            )
        checkpoint = read_head(str(folder), Target(name=TARGET_NAME, layers=1, hidden=32, vocabulary=61))
        counter = CountingDevice(device)
        drafts = []
        for backend in CudaBackend(device, torch.float32, counter), TorchBackend(device, torch.float32):
            network = from_module(small(), backend)
            head = (Eagle if kind == "eagle3" else DFlash)(checkpoint, network, backend)
            runner = runner_with(head, network, max_batch=3, cache_blocks=8)
            sequences = [
                Sequence(prompt=list(range(10)), max_tokens=9),
                Sequence(prompt=[5], max_tokens=9, sampling=WARM),
            ]
            for sequence in sequences:
                runner.add(sequence)
            runner.step()
            drafter = runner.speculator.drafter
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("vla_runtime.speculation.drafters.head.context_rows", lambda _: 8)

                def draft(drafter=drafter, sequences=sequences):
                    drafts.append(torch.tensor(list(completed(drafter.draft(sequences, 3, 0.0, False)).values())))

                if backend.name == "cuda":
                    counts = counter.count(draft)
                else:
                    draft()
        assert (counts["replays"], counts["waits"], counts["recordings"]) == (2, 1, 0)  # One replay is the catching up.
        assert torch.equal(drafts[0][..., :2], drafts[1][..., :2])
        assert_close(drafts[0][..., 2], drafts[1][..., 2])

    def test_a_step_is_one_upload_one_replay_and_one_wait_for_any_batch(self, device):
        model, counter = counted_model(small(), device, cache_blocks=2 * max(self.batches) + 3)
        runner = TokenRunner(model)
        for batch in self.batches:
            options = {"max_tokens": 9, "sampling": WARM, "grammar": alternating, "depth": 1}
            sequences = [Sequence(prompt=[n % 61], drafter=Scripted([7] * 9), **options) for n in range(batch)]
            for sequence in sequences:
                runner.add(sequence)
            assert counter.count(runner.step) == ONE_OF_EACH
            assert all(sequence.output for sequence in sequences)
            for sequence in sequences:
                runner.cancel(sequence)

    def test_the_count_sees_work_that_goes_past_the_device(self, device):
        counts = CountingDevice(device).count(lambda: torch.ones(2, device=device).sum().item())
        assert counts["other_operations"] == 3
        assert counts["waits"] == (device.type == "cuda")

    def test_a_batch_that_no_graph_holds_runs_the_same_kernels(self, device):
        model, counter = counted_model(small(), device, cache_blocks=4, max_batch=1)
        counter.counts.clear()
        ours, expected = (
            each.logits([Segment(BlockTable(), [5, 9, 2], 2), Segment(BlockTable(), [7, 1], 1)])
            for each in (model, model_of(small(), "torch", device=device))
        )
        assert_close(ours, expected)
        assert counter.counts == {"uploads": 1, "downloads": 1, "waits": 1}

    @pytest.mark.parametrize(
        ("spoil", "reason"),
        [
            (wrong_gate, "differs from torch's by"),
            (wrong_sampler, "chooses other tokens"),
            (refusing_compiler, "out of resource: shared memory"),
            (stale_graphs, "differs from torch's by"),
            (refused_recording, "not permitted when stream is capturing"),
        ],
    )
    def test_a_back_end_that_is_wrong_says_so_and_torchs_serves(self, device, monkeypatch, caplog, spoil, reason):
        spoil(monkeypatch)
        model = Model(from_module(small(), CudaBackend(device, torch.float32, CountingDevice(device))), 4)
        assert model.backend == "torch"
        assert "Using the torch back end, which is slower: the cuda back end" in caplog.text
        assert reason in caplog.text
        assert outputs(TokenRunner(model), [Sequence(prompt=[3, 4], max_tokens=9)]) == [greedy(small(), [3, 4], 9)]

    def test_heads_that_no_kernel_fits_are_named(self, device, caplog):
        assert model_of(small(head_dim=24), "cuda", device=device, cache_blocks=4).backend == "torch"
        assert "no kernel for heads of width 24" in caplog.text

    def test_too_little_memory_at_load_names_the_sizes_and_the_option(self, device, monkeypatch):
        def record(*_):
            raise torch.OutOfMemoryError("CUDA out of memory.")

        monkeypatch.setattr(CountingDevice, "record", record)
        with pytest.raises(DecodeError, match=r"GB free, .* KV cache of .* GB of weights\. Lower --kv-cache-mb"):
            counted_model(small(), device, cache_blocks=4, memory_option="--kv-cache-mb")

    def test_too_little_memory_in_service_fails_one_request(self, device, monkeypatch):
        model, counter = counted_model(small(), device, cache_blocks=4)
        run = model.executor._prepare

        def prepare(batch, choices):
            layout, buffers, replay = run(batch, choices)
            return layout, buffers, exhaust if 60 in batch.tokens[:1] else replay

        def exhaust():
            raise torch.OutOfMemoryError("CUDA out of memory.")

        monkeypatch.setattr(model.executor, "_prepare", prepare)
        counter.counts.clear()
        large = Sequence(prompt=[60], max_tokens=2)
        other = Sequence(prompt=[3], max_tokens=2)
        finish(TokenRunner(model), large, other)
        assert "out of memory" in large.error
        assert other.output == greedy(small(), [3], 2)
        assert counter.counts["waits"] == counter.counts["uploads"], "A pinned buffer was reused without a wait."
