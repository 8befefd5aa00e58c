"""What two stages add to a linear model's file: the joint state, and the first stages' tests."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from fastols.fitting.analysis import Analysis
from fastols.fitting.instruments import Joint, TwoStageModels, joint_job, stages_of
from fastols.inference.instruments import Strength
from fastols.results.model_file import container
from fastols_kernels.layout import Floats, state_size


def two_stage_parts(models: TwoStageModels) -> tuple[dict[str, Floats], dict[str, Any]]:
    """Give the further arrays and the further description."""
    joint = models.joint.models
    arrays = {"joint_state": joint.states}
    if models.robust_strength is not None:
        arrays["first_stage"] = models.robust_strength
    return arrays, {
        "joint_rounding": [joint.settings.precision.tolist(), joint.settings.noise.tolist()]
    }


def restore_two_stages(
    analysis: Analysis, table: pa.Table, description: dict[str, Any]
) -> Analysis[TwoStageModels]:
    """Add what `two_stage_parts` gave to the second stages that were read from a file."""
    job, second, labels = analysis
    wide = joint_job(job)
    size, stages = wide.design.n_columns, stages_of(wide)
    precision, noise = np.array(description["joint_rounding"], float).reshape(2, size)
    settings = second.settings._replace(precision=precision, noise=noise)
    joint = wide.models(container.numbers(table["joint_state"], state_size(size)), settings)
    joint = replace(joint, df_absorbed=second.df_absorbed, df_nested=second.df_nested)
    strength = None
    if second.robust:
        shape = len(Strength._fields), stages.n_endogenous
        strength = container.numbers(table["first_stage"], *shape)
    return Analysis(job, TwoStageModels.of(second, Joint(joint, stages), strength), labels)
