"""A seeded differential trial: drawn projects, each run straight through and with kills."""
