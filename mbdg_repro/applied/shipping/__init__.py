"""Using a finished classifier: on files, on a dataset, and outside this package.

These names are all that `Run` and the trainer call.
"""

from mbdg_repro.applied.shipping.adapt import adapt as adapt_run
from mbdg_repro.applied.shipping.combined import CombinedRun
from mbdg_repro.applied.shipping.export import export as export_run
from mbdg_repro.applied.shipping.files import predict_files
from mbdg_repro.applied.shipping.scores import evaluate
from mbdg_repro.applied.shipping.training_images import describe_training_images

__all__ = [
    "CombinedRun",
    "adapt_run",
    "describe_training_images",
    "evaluate",
    "export_run",
    "predict_files",
]
