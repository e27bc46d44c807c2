"""From files to batches on a device."""
