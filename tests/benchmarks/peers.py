"""FAISS indexes over the same vectors as a cbirfw index."""

from itertools import cycle

import faiss
import numpy as np

from cbirfw import Method

K, QUERY_COUNT, RECALL_QUERY_COUNT, TRAINING_SIZE, BATCH_SIZE = 100, 5000, 100, 40_000, 2**16
K_FACTORS = 1, 2, 4, 8, 16, 32, 64


class FaissBaselines:
    """The compressed indexes are built once, and cached in `cache_directory`."""

    def __init__(self, index, view, cache_directory):
        values = index.features(Method(view=view)).values
        dims, rng = values.shape[-1], np.random.default_rng(0)
        self.flat, self.cache_directory = faiss.IndexFlatL2(dims), cache_directory
        self.flat.add(values.reshape(-1, dims))
        self.vectors = faiss.rev_swig_ptr(self.flat.get_xb(), values.size).reshape(-1, dims)
        self.queries = self.vectors[rng.integers(len(self.vectors), size=QUERY_COUNT)]
        self.sample = self.vectors[rng.integers(len(self.vectors), size=TRAINING_SIZE)]
        self.ground_truth = self.flat.search(self.queries[:RECALL_QUERY_COUNT], 20)[1]

    def load_compressed(self, factory):
        file = self.cache_directory / f"{factory} {self.vectors.shape}.faiss"
        if not file.exists():
            index = faiss.index_factory(self.vectors.shape[1], factory)
            index.train(self.sample)
            for offset in range(0, len(self.vectors), BATCH_SIZE):
                index.add(self.vectors[offset : offset + BATCH_SIZE])
            self.cache_directory.mkdir(exist_ok=True)
            faiss.write_index(index, str(file))
        return faiss.read_index(str(file))

    def add_refinement(self, base_index, k_factor):
        """Return the equivalent of the factory suffix `,RFlat`."""
        index = faiss.IndexRefine(base_index, self.flat)
        index.k_factor = k_factor
        return index

    def make_search_function(self, index):
        queries = cycle(self.queries)
        return lambda: index.search(next(queries)[None], K)

    def compute_recall(self, index):
        """Return the recall of the exact top 20 in the top 20 of `index`."""
        found = index.search(self.queries[:RECALL_QUERY_COUNT], K)[1][:, :20]
        return np.mean([np.isin(*pair) for pair in zip(self.ground_truth, found, strict=True)])

    def tune_for_recall(self, codes):
        """Yield (label, index) with the least `k_factor` for 0.99 recall: a flat scan, then each `nprobe`."""
        flat_pq, ivfpq = self.load_compressed(codes), self.load_compressed(f"IVF1024,{codes}")
        for k_factor in K_FACTORS:
            if self.compute_recall(index := self.add_refinement(flat_pq, k_factor)) >= 0.99:
                yield f"`{codes},RFlat`, k_factor {k_factor}", index
                break
        for ivfpq.nprobe in 2, 4, 8, 16, 32, 64, 128:
            for k_factor in K_FACTORS:
                if self.compute_recall(index := self.add_refinement(ivfpq, k_factor)) >= 0.99:
                    yield f"`IVF1024,{codes},RFlat`, nprobe {ivfpq.nprobe}, k_factor {k_factor}", index
                    break
