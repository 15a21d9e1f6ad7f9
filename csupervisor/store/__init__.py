"""The state directory: node state, job records and the ledger of owed epilogs."""
