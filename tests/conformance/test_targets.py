"""The targets are what they claim to be, and the docs say what the back ends declare."""

from conformance import table
from conformance.targets import only


@only("native")
def test_the_table_in_the_docs_is_current():
    page = table.PAGE.read_text()
    assert page == table.updated(page), "Run `.venv/bin/python tests/conformance/table.py`"


@only("supervised", "old-bwrap")
def test_doctor_passes_and_names_what_the_target_has_set(scene, daemon):
    done = scene.cli("doctor")
    assert done.returncode == 0, done
    assert daemon.variables.get("SANDBOXD_BWRAP", "the guest checks each connect") in done.stdout.decode()
