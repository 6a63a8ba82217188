"""A call may act on news that is already out of date, as when it finds its runner gone before the guest."""

import psutil
import pytest
from faults.shortages import served
from scenes import UNOBSERVED, eventually

from sandboxd_client import SandboxLostError

ENDS_GO_UNNOTICED = """
from sandboxd.backends.channel import Channel
receive = Channel._receive
Channel._receive = lambda it: receive(it) if it._waiting else it._loop.remove_reader(it._connection.fileno())
"""


def test_a_call_that_is_the_first_to_meet_a_dead_guest_says_that_the_sandbox_is_lost(scene):
    def sleepers():
        found = psutil.process_iter(["name", "cwd"])
        return [it for it in found if it.info == {"name": "sleep", "cwd": str(scene.ws)}]

    with served(patch=ENDS_GO_UNNOTICED) as (client, _):
        box = client.sandbox(workspace=scene.ws, policy=UNOBSERVED)
        with box.stream(["sleep", "600"]) as running:
            (sleeper,) = eventually(sleepers)
            runner, guest = sleeper.parents()[:2]
            sleeper.kill()
            running.wait()
        guest.kill()
        eventually(lambda: not runner.is_running())
        with pytest.raises(SandboxLostError, match="its guest ended"):
            box.run("true")


REPLACED_ONCE_SELECTED = """
from sandboxd.hostfs.tree import Entry
from sandboxd.manager.held import HeldReview
select = HeldReview._select
def select_and_replace(review, request):
    selection = select(review, request)
    for held in selection.named:
        review._store.hold(held.workspace, held.path, None, Entry(held.new.mode, b"first\\nsecond\\n"), held.reason)
    return selection
HeldReview._select = select_and_replace
"""


def test_a_held_change_that_is_replaced_while_it_is_being_shown_is_shown_as_it_now_is(scene):
    with served(patch=REPLACED_ONCE_SELECTED) as (client, _):
        client.run("echo first > .envrc", workspace=scene.ws)
        assert "+second" in client.diff_held(workspace=scene.ws)
