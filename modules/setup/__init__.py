"""From a folder of scans to a configuration that suits them: init, check, stats and preview."""
