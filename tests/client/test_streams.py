import queue
import signal

import pytest
from scenes import eventually


def read_until(stream, text):
    seen = b""
    while text not in seen:
        seen += next(stream).stdout
    return seen


def test_output_comes_while_the_command_runs_and_keeps_its_streams_apart(scene, box):
    with box.stream("echo out; until [ -e go ]; do sleep 0.01; done; echo err >&2; exit 4") as stream:
        assert next(stream).stdout == b"out\n" and stream.result is None
        box.write_file("go", b"")
        assert [(chunk.stdout, chunk.stderr) for chunk in stream] == [(b"", b"err\n")]
        assert (stream.result.exit_code, stream.result.stdout) == (4, b"")


def test_input_is_sent_as_it_is_made(box):
    lines = queue.Queue()
    with box.stream(["cat"], stdin=iter(lambda: lines.get(timeout=10), None)) as stream:
        for line in (b"one\n", b"two\n"):
            lines.put(line)
            assert next(stream).stdout == line
        lines.put(None)
        assert stream.wait().exit_code == 0


def test_an_error_in_the_input_reaches_the_caller_and_is_not_taken_for_its_end(scene, box):
    def broken():
        yield b"half"
        raise ZeroDivisionError

    for _ in range(10):
        with pytest.raises(ZeroDivisionError):
            box.stream("cat && touch finished", stdin=broken()).wait()
    eventually(lambda: not scene.client.attach(box.id).info.busy)
    assert not (scene.ws / "finished").exists()


def test_a_stream_is_not_truncated(box):
    data = bytes(range(256)) * 20_000
    with box.stream(["cat"], stdin=data) as stream:
        assert b"".join(chunk.stdout for chunk in stream) == data
        assert not stream.result.truncated


def test_a_signal_reaches_a_command_that_leaves_its_input_unread(box):
    with box.stream("trap 'exit 9' USR1; echo up; sleep 600 & wait", stdin=bytes(20 << 20)) as stream:
        read_until(stream, b"up")
        stream.send_signal(signal.SIGUSR1)
        assert stream.wait().exit_code == 9
        stream.send_signal(signal.SIGUSR1)


def test_a_terminal_has_its_size_and_follows_a_resize(box):
    script = "trap 'stty size </dev/tty; exit' WINCH; test -t 0 -a -t 2 && stty size; sleep 600 & wait"
    with box.stream(script, terminal=(30, 100), timeout=20) as stream:
        read_until(stream, b"30 100\r\n")
        stream.resize(40, 120)
        assert read_until(stream, b"\n") == b"40 120\r\n"


def test_the_end_of_input_ends_a_reader_on_a_terminal(box):
    with box.stream("wc -c", stdin=b"no newline", terminal=(24, 80), timeout=20) as stream:
        assert b"".join(chunk.stdout for chunk in stream).endswith(b"10\r\n")


def test_leaving_a_stream_kills_its_command(scene, box):
    with box.stream("echo up; sleep 600") as stream:
        read_until(stream, b"up")
    assert stream.wait().ending == "cancelled"
    eventually(lambda: not scene.client.attach(box.id).info.busy)


def test_a_late_reader_gets_all_the_output_of_a_command_that_left_its_input_unread(scene, box):
    for _ in range(3):
        with box.stream("head -c 100000; touch ended", stdin=bytes(50 << 20)) as stream:
            eventually(lambda: (scene.ws / "ended").exists() and not scene.client.attach(box.id).info.busy)
            box.run("rm ended")
            assert sum(len(chunk.stdout) for chunk in stream) == 100_000
            assert stream.result.exit_code == 0
