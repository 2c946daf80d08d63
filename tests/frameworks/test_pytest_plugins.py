"""`@pytest.mark.leakwatch` beside other pytest plugins."""

from tests.marked_suites import KEEPING_LINE, OTHER_PLUGINS, run_suite

pytest_plugins = ["pytester"]


def test_async_tests_mocks_and_coverage(pytester):
    suite = run_suite(
        pytester,
        """
        import asyncio, threading, unittest, freezegun, pytest_asyncio

        @pytest_asyncio.fixture
        async def queue():
            await (jobs := asyncio.Queue()).put(1)
            yield jobs

        @both_ways
        @pytest.mark.asyncio
        async def test_asyncio(leaks, queue):
            keep(leaks * queue.get_nowait())

        @pytest.fixture
        def anyio_backend(): return "asyncio"

        @both_ways
        @pytest.mark.anyio
        async def test_anyio(leaks):
            await asyncio.sleep(0)
            keep(leaks)

        @freezegun.freeze_time("2020-01-01")
        class TestWithAFrozenClock(unittest.TestCase):
            def test_ends(self): pass

        @both_ways
        def test_mocker(leaks, mocker):
            mocker.patch("os.getlogin")(bytearray(50_000)), keep(leaks)

        @both_ways
        def test_a_thread_for_coverage_to_trace(leaks):
            (thread := threading.Thread(target=keep, args=[leaks])).start()
            thread.join()
        """,
        *("-Werror", "--cov=.", "-oasyncio_default_fixture_loop_scope=function"),
        plugins=OTHER_PLUGINS,
    )
    assert suite.unusual() == {}
    assert all(KEEPING_LINE in text for text in suite.texts.values())
