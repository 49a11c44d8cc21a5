"""A worker: it leases tasks from the ledger and runs each in a supervised child."""
