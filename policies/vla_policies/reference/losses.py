"""What the two stages of training minimise."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vla_policies.reference.config import ReferenceConfig
from vla_policies.reference.network import Locator, ReferenceNetwork, fourier

OCTAVES = 8
LABEL_SPREAD_BINS = 1.0


class LocatorLoss(nn.Module):
    """The auxiliary loss: the heatmap must point at the named block."""

    def __init__(self, locator: Locator) -> None:
        super().__init__()
        self.locator = locator

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        heatmap = self.locator.heatmap(batch["images"], batch["words"])
        # Shared among the four nearest cells, so that its centre of mass is the keypoint exactly.
        x, y = (
            (1 - (torch.arange(cells, device=heatmap.device) + 0.5 - (at[:, None] + 1) / 2 * cells).abs()).clamp(min=0)
            for at, cells in zip(batch["keypoints"].T, (heatmap.shape[2], heatmap.shape[1]), strict=True)
        )
        error = (self.locator.keypoint(heatmap) - batch["keypoints"]).abs().mean()
        return F.cross_entropy(heatmap.flatten(1), (y[:, :, None] * x[:, None]).flatten(1)) + 10 * error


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
        return F.cross_entropy(logits.flatten(0, 2), targets.flatten(0, 2))

    @torch.no_grad()
    def write_tables(self) -> None:
        self.decoder.model.embed_tokens.weight.copy_((self.input_features @ self.input_map).flatten(0, 1))
        self.decoder.lm_head.weight.copy_((self.output_features @ self.output_map / 4).flatten(0, 1))
