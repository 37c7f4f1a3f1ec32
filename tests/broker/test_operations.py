"""Rebuilding, restoring and closing, with other requests queued around them."""

import os
from contextlib import closing
from pathlib import Path

from onewriter_broker.disk.partial import Partial
from tests.broker import live_files
from tests.broker.raw_client import Peer, step
from tests.support import column, eventually, file_status

CREATE = "CREATE TABLE t(v)"
TRANSFER = "UPDATE transfers SET count = count + 1"


def test_no_write_gets_into_a_damaged_file_behind_a_rebuild(home, serve):
    path, key = home / "a.db", {"key": "k", "digest": b"d"}
    live_files.sql(path, f"{live_files.WAL}{live_files.BANK}; CREATE VIRTUAL TABLE f USING fts5(v)")
    rebuild, write = step("INSERT INTO f(f) VALUES ('rebuild')"), step(TRANSFER)
    broker = serve()
    with closing(Peer(path)) as peer:
        assert peer.outcomes((rebuild, key, None)) == ["ok"]
    broker.stop()
    live_files.break_a_page(path)
    serve()
    with closing(Peer(path)) as peer:
        eventually(lambda: file_status(path)["health"] == "quarantined")
        assert peer.outcomes((rebuild, key, None), (write, None, None)) == ["ok", "Quarantined"]


def test_a_write_behind_a_restore_waits_for_it_though_another_is_in_doubt(home, serve):
    path, write = home / "a.db", step(TRANSFER)
    live_files.sql(path, live_files.WAL + live_files.BANK)
    serve()
    with Partial(str(path)) as staged:
        Path(staged.path).write_bytes(path.read_bytes())
        live_files.break_a_page(path)
        restore = {"restore": os.fsencode(os.path.basename(staged.path))}
        with closing(Peer(path)) as peer:
            eventually(lambda: file_status(path)["health"] == "quarantined")
            found = peer.outcomes((write, None, b"old"), (b"", restore, None), (write, None, None))
    assert found == ["OutcomeUnknown", "ok", "ok"]
    assert column(path, "SELECT count FROM transfers") == [1]


def test_a_close_drops_the_receipts_that_it_confirms(home, serve):
    serve()
    with closing(Peer(home / "a.db")) as peer:
        assert peer.outcomes((step(CREATE), {}, None)) == ["ok"]
        assert peer.outcomes((b"", {"checkpoint": "close"}, None)) == ["ok"]
        assert column(home / "a.db", "SELECT id FROM _onewriter") == [0]
