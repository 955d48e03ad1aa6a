"""Plans a study's runs and carries them out in worker processes."""
