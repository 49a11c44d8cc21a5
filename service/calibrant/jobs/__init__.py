"""The ledger in Redis, which decides what runs, and the delivery of tasks to workers."""
