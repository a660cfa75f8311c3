"""Groups of duplicates, and which of their files are redundant.

Only `copies` is imported with cbirfw. The other modules load OpenCV, so they are imported on first use.
"""
