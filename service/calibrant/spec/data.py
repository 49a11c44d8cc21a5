"""How shards are read and fed to the model."""

from pydantic import Field

from calibrant.record import Options


class DataOptions(Options):
    """Mixed into the job spec, so these are top-level fields."""

    batch_size: int | None = Field(None, ge=1, le=65_536)
    label_key: str | None = Field(None, description="The array in each shard that holds class labels")
    max_bad_share: float = Field(0.2, ge=0, le=1, description="Past this share of bad data the job fails")
    keep_outlier_shards: bool = False
