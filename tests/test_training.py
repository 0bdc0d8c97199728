import pytest
import torch
from vla_envs.conveyor.tasks import BINS, COLOURS
from vla_policies.reference.losses import ChunkLoss
from vla_policies.reference.policy import load
from vla_policies.reference.train import train

from vla_runtime import InputError, run_rollout


def test_the_exported_tables_give_the_logits_that_were_trained():
    policy = load()
    torch.manual_seed(0)
    loss = ChunkLoss(policy.network, policy.config)
    torch.nn.init.normal_(loss.output_map, std=0.1)
    loss.write_tables()
    pose, shown, first_ids = torch.randint(256, (1, 5)), torch.randint(256, (1, 16, 5)), torch.arange(5) * 256
    senses = {"keypoints": torch.rand(1, 2), "words": torch.tensor([[3, 4]]), "state": torch.rand(1, 10)}
    trained = loss.logits(senses | {"pose": pose.float(), "shown": shown.float()})
    embed = policy.decoder.model.embed_tokens
    prompt = policy.network.prompter(*senses.values(), embed(pose + first_ids))
    logits = policy.decoder(inputs_embeds=torch.cat([prompt, embed(shown + first_ids).flatten(1, 2)], dim=1)).logits
    own_axis = logits[0, 5:-1].view(16, 5, 5, 256).diagonal(dim1=1, dim2=2).mT
    torch.testing.assert_close(own_axis, trained[0], atol=1e-3, rtol=1e-3)


def test_an_interrupted_run_resumes_and_its_checkpoint_runs(tmp_path):
    out, stages = tmp_path / "policy", []

    def interrupt(stage, done, total):
        if (stage, done) == ("decoder", 2):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(out, seed=0, effort=0.002, device="cpu", report=interrupt)
    with pytest.raises(InputError, match="another seed"):
        train(out, seed=1, effort=0.002, device="cpu", report=interrupt)
    train(out, seed=0, effort=0.002, device="cpu", report=lambda stage, *_: stages.append(stage))
    assert set(stages) == {"decoder"}
    assert sorted(path.name for path in out.iterdir()) == ["model.safetensors", "vla_policy.json"]
    with pytest.raises(InputError, match="not empty"):
        train(out, seed=0, effort=0.002, device="cpu", report=interrupt)

    words = load(out).config.words
    task = " ".join(next(word for word in kind if word in words) for kind in (COLOURS, BINS))
    report = run_rollout(str(out), task=task, episodes=1, clock="virtual", pictures=False, out=tmp_path / "run")
    assert report["chunks"] > 0
    assert report["faults"] == 0
