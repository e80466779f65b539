"""One rank of a real model, run on shapes alone. The plugin above the device is unchanged."""
