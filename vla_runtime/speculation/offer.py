"""What the speculator keeps for the length of one step."""

from dataclasses import dataclass, field

from vla_runtime.speculation.draft import NO_DRAFT, Draft
from vla_runtime.speculation.sequence import Sequence


@dataclass(slots=True)
class StepLimits:
    batch: list[Sequence]  # All sequences in the pass, those that are still in their prefill too.
    rows: int  # The pass's rows before any draft.
    prefill_rows: int  # How many rows of prompts the target takes on in one pass.
    pass_s: float  # The longest that the pass may take, by the scheduler's budget.
    sliced: bool  # Passes hand control back between their slices.


@dataclass(slots=True)
class Offer:
    """One sequence's drafts. Those that are not verified are scored against the output all the same."""

    limit: int  # The deepest that a chain may be.
    free: Draft = field(default_factory=lambda: NO_DRAFT)  # From the drafter that costs nothing.
    tree_chances: list[float] | None = None  # For each of its tokens, if it is a tree.
    model: Draft = field(default_factory=lambda: Draft("model"))
    model_limit: int = 0
    by_model: bool = False
    depth: int = 0

    @property
    def chosen(self) -> Draft:
        return (self.model if self.by_model else self.free).first(self.depth)

    @property
    def wants_model(self) -> bool:
        return self.by_model and len(self.model.tokens) < self.depth
