"""Text, sound and tables, which planning turns into shards."""
