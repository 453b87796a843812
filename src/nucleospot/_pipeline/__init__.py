"""The whole run."""
