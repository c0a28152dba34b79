"""Everything that is specific to runs and checkpoints of format 1."""

from reinforce_jax.experiment.storage.format_1.arrays import migrate_arrays
from reinforce_jax.experiment.storage.format_1.orbax_store import read_arrays
from reinforce_jax.experiment.storage.format_1.provenance import find_config_differences
from reinforce_jax.experiment.storage.format_1.settings import is_stored_config, migrate_settings

__all__ = ["find_config_differences", "is_stored_config", "migrate_arrays", "migrate_settings", "read_arrays"]
