"""Reading shards into batches that fit the model."""
