"""From files to training batches: finding, reading, projecting and sampling scans."""
