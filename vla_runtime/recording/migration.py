"""Gives a dataset the column for interventions, so that a person's corrections can follow its episodes.

The earlier episodes get false, and the column gets no statistics. The disk needs room for a copy of data/.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from lerobot.datasets.feature_utils import get_hf_features_from_features
from lerobot.datasets.utils import DATA_DIR, INFO_PATH

from vla_runtime.recording.episode import rows_writer
from vla_runtime.recording.messages import INTERVENTION
from vla_runtime.recording.staging import Staging


def add_interventions(root: Path, staging: Staging, info: Any, feature: dict[str, Any] | None) -> None:
    """`feature` is None if the run does not need the column. An addition that a crash cut short is finished even so.

    Every file is rewritten aside first, so a full disk changes nothing. info.json is renamed into place before the
    rows, because LeRobot opens rows that lack a column, and refuses those that have one too many.
    """
    names = []
    if INTERVENTION not in info.features:
        if feature is None:
            return
        info.features[INTERVENTION] = feature
        names.append(staging.write(INFO_PATH, json.dumps(info.to_dict(), indent=4).encode()))
    for path in sorted((root / DATA_DIR).glob("*/*.parquet")):
        if INTERVENTION not in pq.read_schema(path).names:
            names.append(str(path.relative_to(root)))
            _copy_with_column(path, staging.path(names[-1]), get_hf_features_from_features(info.features).arrow_schema)
    staging.publish(names)


def _copy_with_column(source: Path, target: Path, schema: pa.Schema) -> None:
    """It goes by row groups, which bounds the memory and keeps the episodes where a streaming reader finds them."""
    with pq.ParquetFile(source) as rows, target.open("wb") as file, rows_writer(file, schema) as writer:
        for number in range(rows.num_row_groups):
            group = rows.read_row_group(number)
            group = group.append_column(INTERVENTION, pa.array(np.zeros(len(group), bool)))
            writer.write_table(group.select(schema.names).cast(schema))
