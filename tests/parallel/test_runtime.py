"""The reference-counted BLAS thread limit."""

from concurrent.futures import ThreadPoolExecutor

from threadpoolctl import threadpool_info, threadpool_limits

from cbirfw.parallel.runtime import limit_blas_threads


def get_blas_thread_counts():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def test_limit_blas_threads_restores_count_after_last_overlapping_context():
    first, second = limit_blas_threads(), limit_blas_threads()
    with threadpool_limits(2, "blas"):
        expected = get_blas_thread_counts()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert 1 in get_blas_thread_counts()
        second.__exit__(None, None, None)
        assert get_blas_thread_counts() == expected


def test_limit_blas_threads_works_in_another_thread_than_its_first_caller():
    def get_limited_counts():
        with limit_blas_threads():
            return get_blas_thread_counts()

    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as executor:
        assert 1 in get_limited_counts()
        assert 1 in executor.submit(get_limited_counts).result()
        assert get_blas_thread_counts() == {2}
