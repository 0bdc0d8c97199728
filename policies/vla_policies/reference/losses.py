"""What the two stages of training minimise."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vla_policies.reference.config import ReferenceConfig
from vla_policies.reference.network import CONTEXT_WIDTH, Locator, ReferenceNetwork, fourier

OCTAVES = 8
LABEL_SPREAD_BINS = 1.0
FORESIGHT_CHUNKS = 2  # how far ahead a locator with no labels must foresee the actions
LEAST_KEYPOINT_STD = 0.02  # of half an image
STATE_HIDDEN_SHARE = 0.5
LIGHT_CHANGE = 0.1


def camera_images(batch: dict[str, Tensor]) -> list[Tensor]:
    return [batch[f"images.{camera}"] for camera in range(sum(name.startswith("images.") for name in batch))]


class LocatorLoss(nn.Module):
    """The auxiliary loss: the heatmap must point at the named block."""

    def __init__(self, locator: Locator) -> None:
        super().__init__()
        self.locator = locator

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        heatmaps = self.locator.heatmaps(batch["images.0"], self.locator.filters(batch["words"])[0])
        heatmap = heatmaps[:, 0]
        # Shared among the four nearest cells, so that its centre of mass is the keypoint exactly.
        x, y = (
            (1 - (torch.arange(cells, device=heatmap.device) + 0.5 - (at[:, None] + 1) / 2 * cells).abs()).clamp(min=0)
            for at, cells in zip(batch["keypoints"].T, (heatmap.shape[2], heatmap.shape[1]), strict=True)
        )
        error = (self.locator.keypoints(heatmaps)[:, 0] - batch["keypoints"]).abs().mean()
        return F.cross_entropy(heatmap.flatten(1), (y[:, :, None] * x[:, None]).flatten(1)) + 10 * error


class ForesightLoss(nn.Module):
    """With no labels, the keypoints are those from which a small network best foresees the actions.

    The state alone foretells most of a smooth motion, so it is often hidden, which makes the locator look.
    """

    def __init__(self, locator: Locator, config: ReferenceConfig) -> None:
        super().__init__()
        self.locator, self.bins = locator, config.bins
        self.state_mean = nn.Buffer(torch.tensor(config.state_mean))
        self.state_std = nn.Buffer(torch.tensor(config.state_std))
        self.words = nn.EmbeddingBag(len(config.words) + 1, 32, mode="mean", padding_idx=0)
        self.standardise = nn.BatchNorm1d(len(config.keypoint_mean), eps=LEAST_KEYPOINT_STD**2, affine=False)
        self.fuse = nn.Sequential(
            nn.Linear(len(config.keypoint_mean) + 32 + len(config.state_names) + 1, CONTEXT_WIDTH),
            nn.SiLU(),
            nn.Linear(CONTEXT_WIDTH, CONTEXT_WIDTH),
            nn.SiLU(),
        )
        self.head = nn.Linear(CONTEXT_WIDTH, FORESIGHT_CHUNKS * config.chunk_steps * len(config.action_names))

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        words, future = batch["words"], batch["labels"] / (self.bins - 1) * 2 - 1
        images = [
            own * (1 + LIGHT_CHANGE * (torch.rand(len(words), 1, 1, 1, device=words.device) * 2 - 1))
            for own in camera_images(batch)
        ]
        shown = torch.rand(len(words), 1, device=words.device) > STATE_HIDDEN_SHARE
        state = (batch["state"] - self.state_mean) / self.state_std * shown
        senses = [self.standardise(self.locator(images, words)), self.words(words), state, shown]
        foreseen: Tensor = self.head(self.fuse(torch.cat(senses, dim=1))).view_as(future)
        return ((foreseen - future).abs() * batch["counted"]).mean()


class ChunkLoss(nn.Module):
    """Next-token loss: the decoder is shown what the arm was sent, and must say what the expert would send next.

    The token tables are learnt as linear maps of Fourier features of the bin, so that neighbouring bins share what
    they learn. `write_tables` multiplies them out into the decoder's ordinary embedding and head.
    """

    def __init__(self, network: ReferenceNetwork, config: ReferenceConfig) -> None:
        super().__init__()
        self.prompter, self.decoder = network.prompter, network.decoder
        features = fourier(torch.linspace(-1, 1, config.bins), OCTAVES)
        features = torch.cat([features, torch.ones(config.bins, 1)], dim=1)
        # Coarse octaves dominate the input, where the value is needed, and swing far in the output, where it is chosen.
        falloff = torch.cat([(0.7 ** torch.arange(OCTAVES)).repeat(2), torch.ones(1)])
        self.input_features = nn.Buffer(features * falloff)
        self.output_features = nn.Buffer(features * falloff * 8)
        shape = len(config.action_names), features.shape[1], config.hidden
        self.input_map = nn.Parameter(torch.randn(shape) * 0.4)
        self.output_map = nn.Parameter(torch.zeros(shape))

    def logits(self, batch: dict[str, Tensor]) -> Tensor:
        """[batch, steps, axes, bins]"""
        shown, table = batch["shown"], self.input_features @ self.input_map  # [axes, bins, hidden]
        first_ids = torch.arange(len(table), device=table.device) * table.shape[1]
        pose, chunk = (F.embedding(x.round().long() + first_ids, table.flatten(0, 1)) for x in (batch["pose"], shown))
        prompt = self.prompter(batch["keypoints"], batch["words"], batch["state"], pose)
        inputs = torch.cat([prompt, chunk.flatten(1, 2)[:, :-1]], dim=1)
        hidden = self.decoder.model(inputs_embeds=inputs, use_cache=False).last_hidden_state[:, prompt.shape[1] - 1 :]
        weights = torch.einsum("bsah,afh->bsaf", hidden.unflatten(1, shown.shape[1:]), self.output_map / 4)
        return weights @ self.output_features.T

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        logits = self.logits(batch)
        distance = (torch.arange(logits.shape[-1], device=logits.device) - batch["labels"][..., None]).abs()
        targets = (-0.5 * (distance / LABEL_SPREAD_BINS).clamp(max=8) ** 2).softmax(dim=-1)
        losses = F.cross_entropy(logits.flatten(0, 2), targets.flatten(0, 2), reduction="none")
        return (losses * batch["counted"].flatten() if "counted" in batch else losses).mean()

    @torch.no_grad()
    def write_tables(self) -> None:
        self.decoder.model.embed_tokens.weight.copy_((self.input_features @ self.input_map).flatten(0, 1))
        self.decoder.lm_head.weight.copy_((self.output_features @ self.output_map / 4).flatten(0, 1))


class DisturbedChunkLoss(ChunkLoss):
    """Demonstrations show no mistakes, so the decoder is shown chunks that drift, and must say the true ones."""

    DRIFT_BINS = 1.0  # in a step, at most
    KEYPOINT_NOISE = 0.03  # of each one's scale

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        labels, keypoints = batch["labels"], batch["keypoints"]
        scale = self.DRIFT_BINS * torch.rand(len(labels), 1, 1, device=labels.device)
        shown = (labels + (torch.randn_like(labels) * scale).cumsum(dim=1)).clamp(0, len(self.input_features) - 1)
        keypoints = keypoints + torch.randn_like(keypoints) * self.KEYPOINT_NOISE * self.prompter.keypoint_std
        return super().forward(batch | {"shown": shown, "keypoints": keypoints})
