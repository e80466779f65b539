"""The demo page parser: a small InternVL that forks, in HPD-Parsing's layout, and its oracle."""
