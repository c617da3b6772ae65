"""What is kept on disk: steps and their manifests, the run folder, and the record of requests."""
