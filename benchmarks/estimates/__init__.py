"""Steps at real sizes, estimated by the simulator's clock."""
