"""Types and helpers for all layers: arrays, boxes, k-means, output, parts, paths and validation."""
