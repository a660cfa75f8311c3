"""The storage formats of an index, and read access to them.

`catalog` (SQLite) holds the `manifest`, which names immutable `arrays`. Those make up the `listing` of
images, their `metadata`, the feature `tables`, and the `views` with their `vectors` and `ivfpq` codes.
A search reads all of them through one `snapshot`.
"""
