"""Reads and checks all of a checkpoint but its weights' values. `vla inspect` and the load share it, without torch."""

from dataclasses import dataclass
from pathlib import Path

from vla_policies.openpi.options import Options, chosen_setup
from vla_policies.openpi.prompts import Prompts, find_tokenizer
from vla_policies.openpi.shapes import read_sizes
from vla_policies.openpi.statistics import Statistics, read_statistics
from vla_policies.pi.layout import PiSizes, plain_name
from vla_policies.pi.subtask_prompts import SubtaskPrompts, check_head
from vla_policies.reading import noting
from vla_policies.subtasks import LEAVE_OUT, subtask_settings
from vla_policies.tensors import WEIGHTS, tensor_shapes, weight_files
from vla_runtime.common import extras, tables
from vla_runtime.common.checkpoints import is_jax_checkpoint, read_json
from vla_runtime.contracts import PolicySpec
from vla_runtime.errors import InputError

MODEL_NAMES = {False: "pi0", True: "pi0.5"}


@dataclass(frozen=True, kw_only=True)
class Converted:
    """The config.json that openpi's converter writes. Its trainer writes none."""

    action_dim: int
    action_horizon: int
    paligemma_variant: str
    action_expert_variant: str
    precision: str


class Checkpoint:
    """A part that could not be read is None, and `problems` says why."""

    def __init__(self, folder: Path, options: Options) -> None:
        _refuse_jax(folder)
        self.folder = folder
        self.options = options
        self.setup = chosen_setup(options)
        self.subtasks = subtask_settings(options)
        self.subtask_prompts: SubtaskPrompts | None = None
        self.problems: list[InputError] = []
        self.sizes: PiSizes | None = None
        self.statistics: Statistics | None = None
        self.prompts: Prompts | None = None
        with noting(self.problems):
            files = weight_files(folder)
            extras.require("engine")
            self.sizes = read_sizes(files)
            self._check_network(self.sizes)
        with noting(self.problems):
            self._check_conversion()
        with noting(self.problems):
            self.statistics = read_statistics(folder, self.setup, may_be_path=options.statistics is not None)
        with noting(self.problems):
            extras.require("engine")
            self.prompts = Prompts(find_tokenizer(folder, options.tokenizer), self.setup)
            self._check_prompts(self.prompts)
        with noting(self.problems):
            self._read_subtask_prompts()

    @property
    def spec(self) -> PolicySpec:
        setup = self.setup
        return PolicySpec(
            rate_hz=setup.platform.rate_hz,
            action_names=("",) * setup.platform.action_size,
            state_names=("",) * setup.platform.state_size,
            cameras=dict.fromkeys(setup.cameras, (0, 0)),
            chunk_steps=setup.action_horizon,
            replan_steps=min(setup.platform.replan_steps, setup.action_horizon),
            deltas=setup.deltas,
        )

    def _check_network(self, sizes: PiSizes) -> None:
        platform = self.setup.platform
        if sizes.is_pi05 != self.setup.is_pi05:
            raise InputError(
                f"The weights in {self.folder} are a {MODEL_NAMES[sizes.is_pi05]}'s, and the setup "
                f"{self.options.setup} is for {MODEL_NAMES[self.setup.is_pi05]}. Check the setup."
            )
        if sizes.action_size < (needed := max(platform.state_size, platform.action_size)):
            raise InputError(
                f"The network in {self.folder} has {sizes.action_size} axes, and {platform.name} needs {needed}. "
                "Check the setup."
            )

    def _read_subtask_prompts(self) -> None:
        if self.subtasks is None:
            return
        setup = self.setup
        if not setup.is_pi05:
            raise InputError(
                f"Only pi0.5 was trained to write subtasks, and {self.options.setup} is for pi0. {LEAVE_OUT}"
            )
        if self.sizes is not None:
            check_head({plain_name(name): shape for name, shape in tensor_shapes(self.folder).items()}, self.folder)
        if self.prompts is not None:
            self.subtask_prompts = SubtaskPrompts(
                self.subtasks.prompt, self.prompts.pieces, setup.max_token_len, setup.platform.state_size
            )

    def _check_conversion(self) -> None:
        file = self.folder / "config.json"
        if not (table := read_json(file)):
            return
        try:
            saved = tables.build(Converted, table)
        except InputError as error:
            raise InputError(f"{file} is not as openpi's converter writes it. {error}") from error
        if "lora" in saved.paligemma_variant or "lora" in saved.action_expert_variant:
            raise InputError(
                f"{self.folder} was converted from a LoRA fine-tune. openpi's converter leaves the adapters out, so "
                "these are not the trained weights. Merge the adapters, and convert with a configuration without LoRA."
            )
        if self.sizes is not None and saved.action_dim != self.sizes.action_size:
            raise InputError(
                f"{file} has action_dim {saved.action_dim}, and the weights have {self.sizes.action_size}."
            )
        if self.options.action_horizon is None and saved.action_horizon != self.setup.action_horizon:
            raise InputError(
                f"{file} has action_horizon {saved.action_horizon}, and the setup {self.options.setup} has "
                f"{self.setup.action_horizon}. If the setup is right, choose with --policy-option action_horizon=STEPS."
            )

    def _check_prompts(self, prompts: Prompts) -> None:
        if self.sizes is not None and prompts.vocabulary != self.sizes.vocabulary:
            raise InputError(
                f"{prompts.file} has {prompts.vocabulary} tokens, and the network has {self.sizes.vocabulary}. "
                "Name PaliGemma's with --policy-option tokenizer=PATH."
            )
        prompts.check_task(self.setup.default_prompt or "")


def _refuse_jax(folder: Path) -> None:
    if is_jax_checkpoint(folder) and not (folder / WEIGHTS).exists():
        raise InputError(
            f"{folder} is a JAX checkpoint of openpi. Convert it in openpi's own environment: "
            "python examples/convert_jax_model_to_pytorch.py --checkpoint_dir FOLDER_THAT_HOLDS_PARAMS "
            "--config_name NAME --output_path NEW_FOLDER. Then copy the assets folder into the new one. "
            "For pi0.5 the converter needs 'pi05' in the path that it reads. It does not convert pi0-FAST or LoRA."
        )
