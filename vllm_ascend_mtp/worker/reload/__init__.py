"""New weights for a running model, written where its graphs already read."""
