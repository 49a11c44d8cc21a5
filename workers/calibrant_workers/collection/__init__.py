"""From shards to statistics: measuring a shard, reusing what is known of it, and judging which to keep."""
