"""`make bench`: what a steady decode step costs, beside a baseline in the same run."""
