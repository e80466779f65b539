"""What users set, what is installed, and what is refused."""
