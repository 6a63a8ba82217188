"""Finds out whether a run got the sandbox that was built ahead of time."""

from scenes import eventually

from sandboxd.audit.records import records as all_records


def records(daemon, event):
    return [record for record in all_records(f"{daemon.state}/audit") if record["event"] == event]


def logged(daemon, event):
    return [record["sandbox"] for record in records(daemon, event)]


def waiting(scene):
    """The id of the next spare."""

    def unrecorded():
        planned = {file.parent.name for file in scene.daemon.state.glob("sandboxes/*/journal.json")}
        return planned - set(logged(scene.daemon, "sandbox"))

    return eventually(unrecorded).pop()


def spare(scene, command="true", **options):
    """Repeats a run, and returns the id of the sandbox that then waits."""
    for _ in range(2):
        assert scene.run(command, **options).exit_code == 0
    return waiting(scene)


def by_a_spare(scene, command, before, now):
    """The result of a run with the policy `now`, in a spare that was built for `before`."""

    def served():
        ahead = spare(scene, policy=before)
        result = scene.run(command, policy=now)
        return logged(scene.daemon, "command")[-1] == ahead and [result]

    return eventually(served, 120)[0]  # another test's new folder in the account's home drops a spare
