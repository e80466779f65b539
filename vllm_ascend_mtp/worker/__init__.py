"""The worker process: its device, runner, communicator and ledger."""
