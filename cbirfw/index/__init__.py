"""The on-disk index. `storage` reads it and `update` writes it; `storage` never imports `update`."""
