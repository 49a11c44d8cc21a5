"""One file format a module, each yielding the parts of a shard without loading them."""
